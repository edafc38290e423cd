"""The time from losing one of two hosts until the job has reached the same step again, beside FSDP2 and torchft.

OMP_NUM_THREADS=1 python benchmarks/recovery.py

The hosts have one rank each. They run in a network namespace of their own, since torchft listens on every interface.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from workloads import WORKLOADS

WORKLOAD, MICRO_BATCHES = WORKLOADS["compute-bound"], 4
STEPS, EVERY, FAULT_AFTER, ROUNDS, MOST_SECONDS = 11, 5, 7, 3, 120
OURS, FSDP2, TORCHFT = "isoshard, with snapshots", "FSDP2, with `dcp` on disk", "torchft, with replicas"


def backward(model: nn.Module, step: int, own: Iterable[int], divisor: int) -> None:
    for k in own:
        generator = torch.Generator().manual_seed(step * MICRO_BATCHES + k)
        tokens = torch.randint(WORKLOAD.vocabulary, (WORKLOAD.tokens // 128, 128), generator=generator)
        (F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()) / divisor).backward()


def sharded() -> tuple[nn.Module, torch.optim.Optimizer]:
    dist.init_process_group("gloo")
    model, blocks = WORKLOAD.build()
    for module in [*blocks, model]:
        torch.distributed.fsdp.fully_shard(module)
    return model, torch.optim.AdamW(model.parameters())


def say(text: str) -> None:
    if os.environ["ISOSHARD_HOST"] == "0":
        print(f"{text} at {time.time()}", flush=True)


def with_isoshard(folder: Path) -> nn.Module:
    import isoshard

    model, optimizer = sharded()
    checkpoints = isoshard.Checkpoints(folder / "checkpoints", every=1000)
    for step in range(checkpoints.load_latest(model, optimizer) or 0, STEPS):
        backward(model, step, isoshard.micro_batches(model, MICRO_BATCHES), MICRO_BATCHES)
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save(step + 1, model, optimizer, extra=step + 1)
        say(f"step {step + 1}")
    return model


def with_fsdp2(folder: Path) -> nn.Module:
    model, optimizer = sharded()
    own = range(dist.get_rank(), MICRO_BATCHES, dist.get_world_size())
    first = max((int(file.parent.name) for file in folder.glob("*/.metadata")), default=0)
    if first:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder / str(first))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    for step in range(first, STEPS):
        backward(model, step, own, len(own))
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % EVERY == 0:
            weights, state = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / str(step + 1))
        say(f"step {step + 1}")
    return model


def with_torchft(folder: Path) -> nn.Module:
    """Each host is a replica. The one that is left goes on with its own half of each step."""
    torchft: Any = importlib.import_module("torchft")
    host, model = int(os.environ["ISOSHARD_HOST"]), WORKLOAD.build()[0]
    inner = torch.optim.AdamW(model.parameters())

    def load(state: Any) -> None:
        model.load_state_dict(state[0])
        inner.load_state_dict(state[1])

    group = torchft.ProcessGroupGloo(timeout=timedelta(seconds=10))
    manager = torchft.Manager(
        group, load, lambda: (model.state_dict(), inner.state_dict()), 1, replica_id=f"host{host}"
    )
    optimizer = torchft.Optimizer(manager, inner)
    # A replica that came late would miss steps.
    (folder / f"ready{host}").touch()
    while not (folder / f"ready{1 - host}").exists():
        time.sleep(0.1)
    time.sleep(1)
    while (step := manager.current_step()) < STEPS:
        optimizer.zero_grad()
        backward(model, step, range(host, MICRO_BATCHES, 2), MICRO_BATCHES // 2)
        # Its DistributedDataParallel fails an assertion in the buckets that follow a fault.
        for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
            work.wait()
        optimizer.step()
        if manager.current_step() > step:
            say(f"step {step + 1}")
    return model


SCRIPTS: dict[str, Callable[[Path], nn.Module]] = {OURS: with_isoshard, FSDP2: with_fsdp2, TORCHFT: with_torchft}


def run_rank(name: str, folder: Path) -> None:
    weights = [getattr(each, "full_tensor", each.clone)().detach() for each in SCRIPTS[name](folder).parameters()]
    say(f"hash {hashlib.sha256(b''.join(each.numpy().tobytes() for each in weights)).hexdigest()}")
    if dist.is_initialized():
        dist.destroy_process_group()


def start_host(name: str, host: int, folder: Path, port: int) -> subprocess.Popen[bytes]:
    waits = f"is_host={host == 0},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
    elastic = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}"]
    command = [
        "-m",
        "torch.distributed.run",
        *(["--standalone"] if name == TORCHFT else [*elastic, f"--rdzv-conf={waits}"]),
    ]
    if name == OURS:
        command += ["-m", "isoshard", "run", "--reproducible", f"--snapshot-every={EVERY}"]
        command += [f"--snapshots={folder / f'host{host}'}"]
    # With torchrun's shared store, stock FSDP2 dials the rank that died. Torchft needs that store.
    variables = {"ISOSHARD_HOST": str(host), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(name != TORCHFT))}
    with (folder / "log").open("a") as log:
        command += [__file__, f"--rank-of={name}", f"--folder={folder}"]
        return subprocess.Popen([sys.executable, *command], env=os.environ | variables, stdout=log, stderr=log)


def kill(agent: subprocess.Popen[bytes]) -> None:
    if agent.poll() is None:
        for pid in [*Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split(), str(agent.pid)]:
            os.kill(int(pid), signal.SIGKILL)
    agent.wait()


def run_job(name: str, loses_a_host: bool) -> tuple[float, str]:
    """Seconds from the fault to the end of the step that it interrupted, and the hash."""
    with contextlib.ExitStack() as cleanup:
        folder, fault = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), 0.0
        with socket.create_server(("localhost", 0)) as free:
            port = free.getsockname()[1]
        if name == TORCHFT:
            server = importlib.import_module("torchft.coordination").LighthouseServer
            lighthouse = server("[::]:0", 1, join_timeout_ms=60000, heartbeat_timeout_ms=3000)
            cleanup.callback(lighthouse.shutdown)
            os.environ["TORCHFT_LIGHTHOUSE"] = lighthouse.address()
        agents = [start_host(name, host, folder, port) for host in range(2)]
        for agent in agents:
            cleanup.callback(kill, agent)
        deadline = time.monotonic() + MOST_SECONDS
        while agents[0].poll() is None and time.monotonic() < deadline:
            if loses_a_host and not fault and f"step {FAULT_AFTER} at" in (folder / "log").read_text():
                fault = time.time()
                kill(agents[1])
            time.sleep(0.02)
        log = (folder / "log").read_text()
    if agents[0].returncode:
        raise SystemExit(f"{name} failed:\n{log[-4000:]}")
    return float(re.findall(rf"step {FAULT_AFTER + 1} at (\S+)", log)[-1]) - fault, re.findall(r"hash (\w+)", log)[0]


def compare() -> None:
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    names = [name for name in SCRIPTS if name != TORCHFT or importlib.util.find_spec("torchft")]
    undisturbed = {name: run_job(name, False)[1] for name in names}
    rounds = [{name: run_job(name, True) for name in names} for _ in range(ROUNDS)]
    print("| Contender | Seconds | Their range | Ends with its undisturbed weights |")
    for name in names:
        seconds, hashes = zip(*(each[name] for each in rounds), strict=True)
        spread, is_same = f"{min(seconds):.1f}-{max(seconds):.1f}", set(hashes) == {undisturbed[name]}
        print(f"| {name} | {statistics.median(seconds):.1f} | {spread} | {'Yes' if is_same else 'No'} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--is-apart", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        run_rank(options.rank_of, options.folder)
    elif options.is_apart:
        compare()
    else:
        os.execvp("unshare", ["unshare", "--net", "--uts", "--map-root-user", sys.executable, __file__, "--is-apart"])
