"""Takes one training's snapshots, and resumes it from them."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..._wrap.runtime.ranks import Ranks, start_task
from .. import extra as extras
from .. import names
from ..contents import Contents, whole_job
from ..loading import load_on
from ..reader import Reader
from ..storage.locations import Remote, locate
from ..writing import HostCopies
from . import finding, progress, writing
from .hosts import Hosts
from .progress import Progress

# Of the run's time. Gloo's own threads are not timed, so this leaves room below 2%.
_DEFAULT_SHARE = 0.01

_OUTPUT = "the output folder"


@dataclass
class Shared:
    """What a job's trainings have in common. They use the channel in turn."""

    hosts: Hosts
    every: int | None
    facts: Callable[[], dict[str, str]]  # About the job. A snapshot with others is another job's.
    copies: HostCopies = field(default_factory=HostCopies)
    last_write: Future[float] | None = None

    def settle(self, seconds: float | None = None) -> None:
        wait([self.last_write] if self.last_write else [], seconds)


class Keeper:
    """Making one is collective, and so are `checkpoint`, `read_extra`, `load` and `after_step`."""

    def __init__(self, shared: Shared, number: int, output: str, is_trainers: bool) -> None:
        """`number` counts the script's trainings. `output` is the folder in which this one saves."""
        shared.settle()
        self._shared, self._hosts, self._number, self._output = shared, shared.hosts, number, output
        self._folder = shared.hosts.folder / f"training-{number}"
        files, self._noting = [self._folder / "progress.json"], threading.Lock()
        if agents := progress.agents_folder():
            files.append(agents / f"{shared.hosts.folder.name}-{number}.json")
        self._progress_files = files if self._hosts.leads else []
        known = [each for own in self._hosts.channel.each(self._earlier_progress) for each in own]
        self.found = finding.newest_whole(self._hosts, self._folder)
        known += [Progress(**self.found.note["progress"])] if self.found else []
        self._before = max(known, key=lambda each: (each.time, each.step_size is not None), default=None)
        has_snapshot = self.found is not None or any(each.has_snapshot for each in known)
        self._progress = replace(self._before or Progress(), has_snapshot=has_snapshot)
        self._last = self.found.name if self.found else None
        self._writing: Future[float] | None = None  # It gives the snapshot's cost in seconds.
        self._cost, self._next_look = 0.0, math.inf
        self.has_started = self.has_recovered = self.is_under_way = False
        if self.found is not None:
            # A script may skip a training that has ended, and then the numbers shift. Until one has ended, a trainer's
            # folder may be a new one at each start.
            is_strict = not is_trainers or number > 0 or any(each.has_ended for each in known)
            self._require_same(shared.facts() | ({_OUTPUT: output} if is_strict else {}))

    @property
    def checkpoint(self) -> str | None:
        """What a trainer resumes from if no snapshot is whole."""
        path = self._progress.checkpoint
        is_there = path and self._hosts.channel.first(lambda: isinstance(locate(path), Remote) or Path(path).exists())
        return path if is_there else None

    @property
    def step_size(self) -> dict[str, int] | None:
        return self._progress.step_size

    @step_size.setter
    def step_size(self, size: dict[str, int]) -> None:
        if size != self._progress.step_size:
            self._progress.step_size = size
            self._write_progress()

    @property
    def default_interval(self) -> float:
        """In seconds, from the last snapshot's cost."""
        return self._cost / _DEFAULT_SHARE

    def settle(self) -> None:
        """Returns when no snapshot is being written."""
        self._shared.settle()

    def read_extra(self, modules: list[nn.Module]) -> Any:
        assert self.found is not None
        ranks = whole_job(modules, "a recovery")
        with Reader(self.found.location, ranks, weights_only=False) as reader:
            read = []
            ranks.each(lambda: read.append(extras.read(reader, names.Models(modules))))
            return read[0]

    def load(self, modules: list[nn.Module], optimizers: list[Optimizer], weights_only: bool = False) -> Any:
        """Returns the snapshot's `extra`. Only this user can have written it, so it may hold any object."""
        assert self.found is not None
        self._require_same(self._options_of(optimizers))
        extra = load_on(whole_job(modules, "a recovery"), self.found.location, modules, optimizers, weights_only)
        self._start(self.found.step, "from a snapshot")
        return extra

    def start_at(self, step: int | None) -> None:
        """In place of `load`. `step` is that of the checkpoint which the script has loaded, if any."""
        if step is None and self._progress.has_snapshot:
            raise RuntimeError(
                f"isoshard: this job had reached step {self._progress.step}, but no snapshot is whole on the hosts "
                "that are left, and the script has no checkpoint. Bring a lost host back. To start again from step 0, "
                f"end the job, and remove {self._hosts.folder} on every host."
            )
        source = "from the start, as there was no snapshot yet" if step is None else "from the script's checkpoint"
        self._start(step or 0, source)

    def note_checkpoint(self, path: str) -> None:
        """It counts from the next step on, by when every rank has written its part."""
        self._progress.checkpoint = path

    def after_step(
        self,
        step: int,
        modules: list[nn.Module],
        optimizers: list[Optimizer],
        describe: Callable[[], tuple[dict[str, Any], Any]],
    ) -> None:
        """Call it between steps. If a snapshot is due, `describe` gives its `place`, as JSON, and its `extra`."""
        last, every = self._progress.step, self._shared.every
        if step == last:
            return
        self._progress.seconds_per_step = (time.monotonic() - self._started[1]) / max(1, abs(step - self._started[0]))
        self._note(step)
        is_due = every is not None and step // every != last // every
        if is_due or self._writing is not None or step >= self._next_look:
            ranks = whole_job(modules, "a snapshot")
            if self._look(ranks, step, is_due):
                self._take(ranks, step, modules, optimizers, describe)

    def __enter__(self) -> "Keeper":
        """For as long as a trainer runs."""
        self.is_under_way = True
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.is_under_way, self._progress.has_ended = False, True
            self._note(self._progress.step)

    def _earlier_progress(self) -> list[Progress]:
        self._folder.mkdir(0o700, exist_ok=True)
        known = list(filter(None, map(progress.read, self._progress_files)))
        is_restart = self._number == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        return known or [Progress()] * is_restart

    def _require_same(self, facts: dict[str, str]) -> None:
        saved = self.found.note["facts"] if self.found else {}

        def compare() -> None:
            for name in sorted(name for name in facts if saved.get(name, facts[name]) != facts[name]):
                raise RuntimeError(
                    f"the snapshots in {self._hosts.folder} are of this command, but {name} has changed from "
                    f"{saved[name]} to {facts[name]}. Change it back, or remove that folder on every host."
                )

        self._hosts.channel.first(compare)

    def _options_of(self, optimizers: list[Optimizer]) -> dict[str, str]:
        """They may come from the environment. A script may also scale them by the ranks, so those are in the name."""
        return {
            f"the {name} of optimizer {number} on {self._hosts.channel.count} ranks": repr(value)
            for number, optimizer in enumerate(optimizers)
            for name, value in optimizer.defaults.items()
            if isinstance(value, float)
        }

    def _start(self, step: int, source: str) -> None:
        channel, self.has_started, self.has_recovered = self._hosts.channel, True, self._before is not None
        if self._before is not None and channel.rank == 0:
            line = progress.account_of(self._before, step, source, self._hosts.names, channel.count)
            print(f"{line}\n", end="", file=sys.stderr, flush=True)
        self._progress.hosts = self._hosts.names
        self._started = self._taken = step, time.monotonic()
        # A recovery may have left only one copy, so the next snapshot does not wait.
        self._next_look = step + 1 if self._shared.every is None or self._progress.has_snapshot else math.inf
        self._note(step)

    def _note(self, step: int) -> None:
        self._progress.step, self._progress.time = step, time.time()
        self._write_progress()

    def _write_progress(self) -> None:
        with self._noting:
            for file in self._progress_files:
                self._progress.write(file)

    def _look(self, ranks: Ranks, step: int, is_due: bool) -> bool:
        """Returns whether to take a snapshot now. It raises the last one's failure."""
        if (task := self._writing) is not None:
            if not is_due and not all(ranks.each(task.done)):
                return False
            try:
                self._cost, self._writing = max(ranks.wait_for(task)), None
            except RuntimeError as error:
                raise RuntimeError(
                    f"{error}\nThe snapshot of step {self._taken[0]} failed, and has cost no earlier one. If "
                    f"{self._hosts.folder.parent} is full on a host, make room there, or give --snapshots a larger "
                    "folder."
                ) from error
        if self._shared.every is not None:
            return is_due or step >= self._next_look
        passed = ranks.first(lambda: time.monotonic() - self._taken[1])
        steps_left = (self.default_interval / passed - 1) * abs(step - self._taken[0])
        self._next_look = step + max(1, steps_left // 2)
        return steps_left <= 0

    def _take(
        self,
        ranks: Ranks,
        step: int,
        modules: list[nn.Module],
        optimizers: list[Optimizer],
        describe: Callable[[], tuple[dict[str, Any], Any]],
    ) -> None:
        shared, channel = self._shared, self._hosts.channel
        shared.settle()
        name = ranks.first(lambda: writing.name_for(step))
        for device in {parameter.device for module in modules for parameter in module.parameters()}:
            if device.type != "cpu":  # The rest of the step is no cost of the snapshot's.
                torch.accelerator.current_stream(device).synchronize()
        start, served = time.monotonic(), channel.seconds_serving
        place, extra = describe()
        contents = Contents(ranks, modules, optimizers, extra, lambda: name)
        ranks.each(lambda: contents.cut(shared.copies))
        facts = shared.facts() | self._options_of(optimizers) | {_OUTPUT: self._output}
        note = {"version": finding.VERSION, "progress": self._progress.saved(), "facts": facts, "place": place}
        in_foreground = time.monotonic() - start

        def write() -> float:
            writing.write(self._hosts, self._folder / name, contents, note, self._last)
            self._last, self._progress.has_snapshot = name, True
            self._write_progress()
            return in_foreground + time.thread_time() + channel.seconds_serving - served

        self._writing = shared.last_write = start_task(write)
        self._taken, self._next_look = (step, start), math.inf
