"""A short training run that one rank spoils at a chosen point, and the run that then finishes the job."""

import contextlib
import functools
import gc
import itertools
import os
import re
import signal
import sys
import time
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, rank, ranks, weights_of, wrap
from cluster import Died
from models import LanguageModel, next_token_loss, token_batches

KINDS = ("kill", "stop", "raise", "exit")
PHASES = ("set-up", "forward", "backward", "optimizer", "save")
STEPS, RATE = 3, 2**-10
FILE_OPERATIONS = {"open", "write", "write_bytes", "flush", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir"}
FILE_OPERATIONS |= {"write_record", "write_storage", "write_end_of_file", "dump"}


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str
    transport: str
    strategy: str
    ranks: int
    victim: int
    step: int
    spot: int  # Where in the phase.
    ranks_after: int

    @classmethod
    def draw(cls, kind, phase, transport, random):
        count = random.choice([2, 3])
        where = random.randrange(count), random.randrange(STEPS - 1), random.randrange(60)
        return cls(kind, phase, transport, random.choice(STRATEGIES), count, *where, random.choice([1, 2, 3]))

    def __str__(self):
        return "-".join(map(str, astuple(self)))


@dataclass
class Report:
    error: str
    time: float
    timeout: float
    saved: int  # The number of steps in the last save that this rank saw end.
    later_error: str | None


class Planted(Exception):
    pass


def build():
    return LanguageModel(layers=2, width=8)


@functools.cache
def expected_run():
    """Each step's gradients, and the last weights, from plain PyTorch."""
    model, steps = build(), []
    for _ in range(STEPS):
        steps.append(reference.gradients(model, next_token_loss, token_batches(6)))
        for name, parameter in model.named_parameters():
            parameter.data.sub_(steps[-1][name], alpha=RATE)
    return steps, weights_of(model)


@contextlib.contextmanager
def before_file_operation(number, action):
    """Gives a counter of the operations. With `None`, it only counts."""
    operations = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_OPERATIONS and next(operations) == number:
            action()

    sys.setprofile(watch)
    try:
        yield operations
    finally:
        sys.setprofile(None)


def _assert_own_gradients(model, expected):
    """It needs no other rank, so it holds up to the moment of the fault."""
    for name, parameter in model.named_parameters():
        is_cut = hasattr(parameter.grad, "to_local")
        mine = expected[name].chunk(ranks())[rank()] if is_cut else expected[name]
        assert_same_bits({name: parameter.grad.to_local() if is_cut else parameter.grad}, {name: mine})


def _train(model, folder, first_step, saved, fault=None, strike=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for step in range(first_step, STEPS):
        phase = fault.phase if strike and step == fault.step else None
        for index, batch in enumerate(token_batches(6)[rank() :: ranks()]):
            if phase in ("forward", "backward") and index == fault.spot // 2 % 2:
                hook = strike if phase == "forward" else lambda _, __, output: output.register_hook(strike) and None
                model.blocks[fault.spot % 2].up.register_forward_hook(hook)
            next_token_loss(model, batch).backward()
        _assert_own_gradients(model, expected_run()[0][step])
        if phase == "optimizer":
            strike() if fault.spot % 2 else optimizer.register_step_post_hook(strike)
        isoshard.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        optimizer.zero_grad()
        # Rank 0 makes most of the operations.
        striking = before_file_operation(fault.spot // (4 if rank() else 1), strike) if phase == "save" else None
        with striking or contextlib.nullcontext():
            isoshard.save(folder / "checkpoint", model, optimizer, step + 1)
        saved.append(step + 1)
        if phase == "save":
            strike()


def _error_of(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return None


def _suffer(fault, folder):
    def strike(*_):
        (folder / "struck").write_text(str(time.monotonic()))
        if fault.kind in ("kill", "stop"):
            os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
        raise Planted("a planted fault") if fault.kind == "raise" else SystemExit

    def run():
        if is_victim and fault.phase == "set-up" and fault.spot % 2:
            strike()
        wrap(model, fault.strategy, None)
        if is_victim and fault.phase == "set-up":
            strike()
        _train(model, folder, 0, saved, fault, strike if is_victim else None)

    model, is_victim, saved = build(), rank() == fault.victim, [0]
    expected_run()
    dist.barrier()
    if is_victim:
        # It ends as a script does: by letting go of the group.
        with contextlib.suppress(Planted, SystemExit, RuntimeError):
            run()
        dist.destroy_process_group()
        os._exit(0)
    error, noticed = _error_of(run), time.monotonic()
    is_broken = isinstance(model, isoshard.FSDPModule) and "planted" not in str(error)
    later = _error_of(lambda: model(token_batches(1)[0])) or "no error" if is_broken else None
    return Report(error or "no error", noticed, float(os.environ["ISOSHARD_TIMEOUT"]), saved[-1], later)


def run_into(cluster, fault, folder, timeout=None):
    """Returns what the other ranks report, and when the fault struck. They stay alive, as a script's handler may."""
    timeout = timeout or (1.5 if fault.kind == "stop" else 60)
    environment = {"ISOSHARD_TIMEOUT": str(timeout)}
    results = cluster.run(_suffer, fault.ranks, fault.transport, environment, True, 100, fault=fault, folder=folder)
    assert results.pop(fault.victim) is Died and Died not in results
    is_early = not (folder / "struck").exists() or min(r.time for r in results) < float((folder / "struck").read_text())
    if is_early and timeout < 10:  # The machine stalled a healthy rank.
        (folder / "struck").unlink(missing_ok=True)
        return run_into(cluster, fault, folder, 3 * timeout)
    return results, float((folder / "struck").read_text())


def blames(error, fault):
    """Whether the error says what the rank was doing, and what became of its peer."""
    if "planted fault" in error:
        return fault.phase == "save" and (fault.victim == 0 or f"seen on rank {fault.victim}" in error)
    doing = r"connecting to|setting up unit '|gathering unit '|of unit '|end of a backward|in clipping|in a save|in the"
    causes = {"shm": r"has exited or was killed|did not answer", "c10d": "the process group failed"}
    is_connecting = "connecting" in error
    cause = causes["c10d" if is_connecting else fault.transport] + "|stopped on an error of its own"
    return bool(
        re.search(rf"while rank \d was (at the |in the backward |at the end of the forward )?({doing})", error)
    ) and bool(re.search(cause, error))


def names_the_victim(error, fault):
    return "planted fault" in error or bool(re.search(rf"rank {fault.victim} (has exited|did not answer)", error))


def open_segments():
    links = []
    for link in Path(f"/proc/{os.getpid()}/fd").iterdir():
        with contextlib.suppress(OSError):
            links += [link] if "memfd:isoshard" in os.readlink(link) else []
    if len(links) > 1 and gc.collect():  # Models of earlier jobs are in cycles.
        return open_segments()
    return links


def recover(folder):
    """Finishes the job from whatever was saved, and returns the step that it went on from."""
    model, checkpoint = wrap(build(), "full", None), folder / "checkpoint"
    first_step = isoshard.load(checkpoint, model) if (checkpoint / ".metadata").exists() else 0
    _train(model, folder, first_step, [])
    assert_same_bits(weights_of(model), expected_run()[1])
    if rank() == 0:
        assert len(list(checkpoint.iterdir())) == 2 + ranks(), "the fault left files behind"
    assert len(open_segments()) <= 1, "the fault left shared memory behind"
    return first_step
