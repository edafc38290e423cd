"""What `isoshard check` adds to each rank: it notes what a ledger lacks, skips saves, and ends the script.

Each rank writes its notes to `<rank>.json` in the run's folder. The first to fail writes `failure`.
"""

import contextlib
import functools
import inspect
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _C
from ..._checkpoints import Checkpoints, save
from ..._switch.clock import Clock, running_clock
from ..._torch.internals import in_backward, in_custom_forward, unsaved_buffers
from ..._torch.patching import replace, replace_everywhere, when_imported, wrapping
from ..._wrap.parameters.stand_ins import stored_for
from ..._wrap.runtime import listeners
from ..._wrap.runtime.clearing import parameters_of
from ..._wrap.runtime.model import live_units
from ..._wrap.runtime.unit import Unit
from ..ledger import recording
from ..ledger.set_up import ranks_in_job

VARIABLE = "ISOSHARD_CHECK"  # The arguments of `_Probe`.

_AHEAD = sorted({int(1.3**power) for power in range(62)})  # Steps, up to some millions.
_LIGHTNINGS = {
    "trainer.trainer": "Trainer.save_checkpoint",
    "callbacks.model_checkpoint": "ModelCheckpoint._remove_checkpoint ModelCheckpoint._link_checkpoint",
}
_SAVES = {
    "accelerate.accelerator": "Accelerator.save_state Accelerator.save_model Accelerator.save",
    "transformers.trainer": "Trainer._save_checkpoint Trainer.save_model Trainer.push_to_hub",
    **{
        f"{name}.{part}": _LIGHTNINGS[part]
        for name in ("lightning.pytorch", "pytorch_lightning")
        for part in _LIGHTNINGS
    },
    **dict.fromkeys(("lightning.fabric.fabric", "lightning_fabric.fabric"), "Fabric.save"),
}
_OWN_RANKS = (
    "Let it take its rank and their number from RANK and WORLD_SIZE, as under torchrun. Or run it twice with "
    "ISOSHARD_LEDGER set, and use isoshard diverge."
)


def folder() -> str | None:
    """The run's, under a check, which removes it even if the rank is killed."""
    return json.loads(os.environ.get(VARIABLE, "[null]"))[0]  # type: ignore[no-any-return]


def start_if_asked() -> None:
    if VARIABLE in os.environ and (clock := running_clock()) is not None:
        _Probe(clock, *json.loads(os.environ[VARIABLE]))
        _skip_saves()


def _skip_saves() -> None:
    def skip(*args: object, **kwargs: object) -> None:
        pass

    def skip_in(targets: str, module: Any) -> None:
        for target in targets.split():
            kind, name = target.split(".")
            replace(getattr(module, kind), name, skip)

    replace_everywhere(save, skip)
    # A ledger of the script's own would close the one that the check reads.
    for kind, name in (
        (Checkpoints, "save"),
        *((recording.Ledger, each) for each in ("__init__", "close", "__exit__")),
    ):
        replace(kind, name, skip)
    for module, targets in _SAVES.items():
        when_imported(module, functools.partial(skip_in, targets))


class _Probe:
    def __init__(self, clock: Clock, folder: str, steps: int, checker: int, rank: int, ranks: int) -> None:
        self._clock, self._folder, self._steps, self._checker = clock, Path(folder), steps, checker
        self._rank, self._ranks = rank, ranks
        self._notes: list[dict[str, Any]] = []
        self._updated: set[int] = set()  # Parameters, by `id`, since the last step was counted.
        self._schedules: dict[LambdaLR, int | None] = {}  # With each one's position in the last step.
        self._groups = itertools.count()
        self._has_inferred = self._has_generated = False
        clock.after_step.append(self._note_step)
        listeners.of_models.append(self)
        listeners.after_wrapping.append(self._after_wrapping)
        replace_everywhere(dist.init_process_group, wrapping(dist.init_process_group, self._init_process_group))
        replace(LambdaLR, "get_lr", wrapping(LambdaLR.get_lr, self._note_schedule))
        replace(torch, "multinomial", wrapping(torch.multinomial, self._sample))
        if os.getppid() == checker:
            sys.excepthook = self._on_exception
            threading.Thread(target=self._end_with_checker, daemon=True).start()

    def _end_with_checker(self) -> None:
        while os.getppid() == self._checker:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    def _init_process_group(self, start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The ranks meet in a file. Torch's own store would listen on every interface, at a port that may be taken."""
        options = inspect.signature(start).bind(*args, **kwargs).arguments
        self._require_place(options.get("world_size", -1))
        store = dist.FileStore(str(self._folder / f"store-{next(self._groups)}"), self._ranks)
        start(**options | {"init_method": None, "store": store, "rank": self._rank, "world_size": self._ranks})

    def _require_place(self, ranks: int) -> None:
        if os.getppid() != self._checker:
            self._fail(f"the script starts its own ranks, and check must start them. {_OWN_RANKS}", is_refusal=False)
        if ranks not in (-1, self._ranks):
            self._fail(f"the script's world size is {ranks}, not {self._ranks}. {_OWN_RANKS}", is_refusal=False)

    def _after_wrapping(self, _: Unit) -> None:
        self._require_place(ranks_in_job())
        _after_ledgers_hook(self._after_update)

    def _sample(self, multinomial: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_generated |= self._has_inferred
        return multinomial(*args, **kwargs)

    def _note_schedule(self, get_lr: Callable[[LambdaLR], Any], schedule: LambdaLR) -> Any:
        self._schedules.setdefault(schedule, None)
        return get_lr(schedule)

    def _later_rates(self) -> dict[int, list[float]]:
        """By how many steps they lie ahead. A schedule's length often shows only after its warm-up."""
        rates: dict[int, list[float]] = {}
        for schedule, before in self._schedules.items():
            now = self._schedules[schedule] = schedule.last_epoch
            with contextlib.suppress(Exception):  # It may end, as a list of rates does.
                for ahead in _AHEAD if before is not None else ():
                    place = now + ahead * (now - (before or 0))
                    rates.setdefault(ahead, []).extend(float(factor(place)) for factor in schedule.lr_lambdas)
        return rates

    def before_forward(self, root: Unit, arguments: Any) -> None:
        self._has_inferred = not (torch.is_grad_enabled() or in_custom_forward())
        if len(self._notes) >= self._steps and not self._has_inferred and not in_backward():
            self._end_script()

    def after_forward(self, output: Any) -> None: ...

    def before_gradients_change(self) -> None: ...

    def _note_step(self, optimizer: Optimizer, micro_batches: int) -> None:
        run = self._clock.run
        buffers: dict[str, list[int]] = {}
        for name, buffer in _saved_buffers():
            whole = buffer.full_tensor() if isinstance(buffer, DTensor) else buffer
            buffers.setdefault(name, []).append(_C.fingerprint(whole.detach().to_dense().contiguous()))
        self._notes.append(
            {"step": run.step - 1, "micro_batches": micro_batches, "rates": [], "buffers": buffers}
            | {"has_generated": self._has_generated, "trainers_size": run.size.micro_batches if run.size else None}
        )
        self._notes[-1]["later_rates"] = self._later_rates()
        self._has_generated, self._updated = False, set()
        self._write_notes()

    def _write_notes(self) -> None:
        lifted = {finding.allow: f"{finding.cause}. {finding.fix}" for finding in self._clock.findings.lifted}
        (self._folder / f"{self._rank}.json").write_text(json.dumps({"steps": self._notes, "lifted": lifted}))

    @torch.compiler.disable
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        """A step may have several optimizers. It is over when every gradient has been used."""
        if self._notes and not in_backward():
            rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
            self._notes[-1]["rates"] = list(dict.fromkeys(self._notes[-1]["rates"] + rates))
            self._write_notes()
        if len(self._notes) >= self._steps and not in_backward():
            self._updated |= {id(stored_for(parameter)) for parameter in parameters_of(optimizer)}
            trained = (entry.stored for unit in [*live_units.values()] for entry in unit.entries)
            if all(parameter.grad is None or id(parameter) in self._updated for parameter in trained):
                self._end_script()

    def _end_script(self) -> NoReturn:
        """Collective. No `except`, `finally` or exit handler of the script's gets to run."""
        if recorder := recording._open_recorder():
            recorder.flush()
        if dist.is_initialized():
            dist.barrier()
        _exit(0)

    def _on_exception(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        is_refusal = isinstance(error, RuntimeError) and str(error).startswith("isoshard: ")
        if not is_refusal:
            sys.__excepthook__(kind, error, traceback)
        self._fail(str(error).removeprefix("isoshard: ") if is_refusal else f"{kind.__name__}: {error}", is_refusal)

    def _fail(self, message: str, is_refusal: bool) -> NoReturn:
        # Later failures are the other ranks' answers to the first. A link makes the file appear whole.
        (own := self._folder / f"failure-{os.getpid()}").write_text(json.dumps([message, is_refusal]))
        with contextlib.suppress(FileExistsError):
            os.link(own, self._folder / "failure")
        _exit(1)


def _saved_buffers() -> Iterator[tuple[str, torch.Tensor]]:
    """The others are caches, which may follow what a rank has seen."""
    for model in (module for unit in [*live_units.values()] if unit.model.root is unit for module in unit.modules):
        unsaved = {id(buffer) for module in model.modules() for buffer in unsaved_buffers(module).values()}
        yield from ((name, buffer) for name, buffer in model.named_buffers() if id(buffer) not in unsaved)


@functools.cache
def _after_ledgers_hook(hook: Callable[..., None]) -> None:
    """Hooks run in the order in which they were registered, and the ledger's is once a module is wrapped."""
    register_optimizer_step_post_hook(hook)


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
