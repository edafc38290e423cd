"""`Checkpoints`."""

import functools
import operator
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._runtime.ranks import Ranks
from . import names, optimizers
from .background import BackgroundSave
from .loading import load_on
from .preemption import Preemption
from .saving import Save
from .signals import doing
from .storage import home_at
from .storage.home import MANIFEST, METADATA
from .storage.locations import Location, Remote, flush, locate, names_in
from .storage.manifest import Damaged
from .writing import Snapshots


def _name_of(step: int) -> str:
    return f"step-{step:08}"


def steps_in(folder: Location) -> dict[int, list[str]]:
    """Each numbered subfolder's files, newest step first."""
    found = [(int(match[1]), name) for name in names_in(folder) if (match := re.fullmatch(r"step-([0-9]+)", name))]
    return {step: names_in(folder / name) for step, name in sorted(found, reverse=True) if name == _name_of(step)}


def finished_in(folder: Location) -> dict[int, Location]:
    """The steps whose save has ended, newest first. One with a manifest alone has lost its index since."""
    steps = [step for step, files in steps_in(folder).items() if METADATA in files or MANIFEST in files]
    return {step: folder / _name_of(step) for step in steps}


class Checkpoints:
    """Numbered checkpoints in a folder or at a URL, of which the last `keep` are kept.

    Every rank of the job makes one, and calls its methods together. Call `save` after every step: it saves each
    `every`-th, and also the first after one of `signals`. It then ends the job with `SystemExit`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int = 3,
        *,
        every: int = 1,
        signals: Iterable[int] = (signal.SIGTERM,),
    ) -> None:
        for name, count in (("keep", keep), ("every", every)):
            if operator.index(count) < 1:
                raise ValueError(f"isoshard: {name} is {count}. Give Checkpoints at least 1.")
        location = locate(folder)
        # A save in the background must not follow the script into another working folder.
        self._folder = location if isinstance(location, Remote) else location.absolute()
        self._keep, self._every = keep, every
        self._preemption = Preemption(signals)
        self._snapshots = Snapshots()
        self._pending: BackgroundSave | None = None
        self._damaged: set[int] = set()
        self.step: int | None = None
        """The step that was last saved or loaded."""

    def save(
        self,
        step: int,
        model: nn.Module | Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        extra: Any = None,
        background: bool = True,
        *,
        force: bool = False,
    ) -> None:
        """Saves as `isoshard.save` does, if `step` is a multiple of `every` or `force` is set.

        In the background it returns once the shards are copied. If that save then fails, a later call raises.
        """
        step, modules, listed = operator.index(step), names.modules_in(model), optimizers.listed(optimizer)
        with doing("a save"):
            ranks = _whole_job(modules, "a save")
            is_due, number = self._agree(ranks, step, force or step % self._every == 0)
            if is_due or number is not None:
                self._wait()
                self._save(ranks, step, modules, listed, extra, background and number is None)
        if number is not None:
            if ranks.rank == 0:
                print(f"isoshard: saved step {step} on {signal.Signals(number).name}. Exiting.", file=sys.stderr)
            self._preemption.received = None
            raise SystemExit(128 + number)

    def wait(self) -> None:
        """Returns when the last save is complete and old steps have been removed, or raises its error."""
        with doing("a wait for a save"):
            self._wait()

    def load_latest(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    ) -> Any:
        """Loads the newest whole checkpoint, and returns its `extra`. It returns `None` if there is no checkpoint.

        A damaged one is passed over with a warning, unless all are damaged.
        """
        modules, listed = names.modules_in(model), optimizers.listed(optimizer)
        self.wait()
        ranks = _whole_job(modules, "a load")
        steps = ranks.first(lambda: list(finished_in(self._folder)))
        for step in steps:
            try:
                extra = load_on(ranks, self._folder / _name_of(step), modules, listed)
            except Damaged as error:
                if step == steps[-1]:
                    raise Damaged(f"{error}\nNo checkpoint in {self._folder} is whole.") from error
                self._damaged.add(step)
                warnings.warn(f"{error}\nAn earlier step is loaded in its place.", stacklevel=2)
            else:
                self.step = step
                return extra
        return None

    def _agree(self, ranks: Ranks, step: int, is_due: bool) -> tuple[bool, int | None]:
        """Also returns a signal that any rank has received."""
        has_failed = self._pending is not None and self._pending.has_failed
        told = ranks.each(lambda: (step, is_due, has_failed, self._preemption.received))
        steps, are_due, have_failed, numbers = zip(*told, strict=True)
        if len(set(steps)) > 1:
            raise RuntimeError(f"isoshard: ranks are saving the steps {sorted(set(steps))}. Give all the same.")
        if step < 0:
            raise ValueError(f"isoshard: the step is {step}. Count from 0 or later.")
        number = next(filter(None, numbers), None)
        if number is not None:
            self._preemption.answer()
            try:
                self._wait()
            except RuntimeError as error:  # It must not stand in the way of the last chance to save.
                warnings.warn(str(error), stacklevel=3)
        if any(have_failed):
            self._wait()
        return any(are_due), number

    def _wait(self) -> None:
        if self._pending is not None:
            try:
                self._pending.finish()
            except RuntimeError:
                self._pending = self.step = None
                raise
            self._pending = None

    def _save(
        self,
        ranks: Ranks,
        step: int,
        modules: list[nn.Module],
        listed: list[torch.optim.Optimizer],
        extra: Any,
        background: bool,
    ) -> None:
        if self.step is None or step < self.step:
            ranks.first(lambda: self._require_newest(step))
        save = Save(self._folder / _name_of(step), ranks, modules, listed, extra)
        if background:
            try:
                with save.explaining():
                    save.begin(self._snapshots)
            except BaseException:
                save.discard()
                raise
            self._pending = BackgroundSave(save, ranks, functools.partial(_rotate, *self._rotation(step)))
        else:
            save.carry_out()
            ranks.first(lambda: _rotate(*self._rotation(step)))
        self.step = step

    def _rotation(self, step: int) -> tuple[Location, int, int, set[int]]:
        self._damaged.discard(step)
        return self._folder, step, self._keep, set(self._damaged)

    def _require_newest(self, step: int) -> None:
        newest = next((saved for saved in finished_in(self._folder) if saved not in self._damaged), step)
        if newest > step:
            raise RuntimeError(
                f"{self._folder} already has step {newest}, which would be loaded in the place of step {step}. Resume "
                "with load_latest, remove the later steps, or use another folder."
            )


def _whole_job(modules: list[nn.Module], purpose: str) -> Ranks:
    """A pipeline's stages must keep and resume the same steps."""
    ranks = Ranks.holding(nn.ModuleList(modules), purpose)
    return ranks if ranks.are_whole_job else Ranks(dist.group.WORLD)


def _rotate(folder: Location, newest: int, keep: int, damaged: set[int]) -> None:
    """Runs once `newest` is complete. It removes the oldest first, and what killed saves have left."""
    flush(folder.parent)
    steps = steps_in(folder)
    whole = [step for step, files in steps.items() if METADATA in files]
    kept = [newest, *(step for step in whole if step < newest and step not in damaged)][:keep]
    for step in reversed(steps):
        is_unfinished = step not in whole and MANIFEST not in steps[step]
        if step not in kept and (step < newest or is_unfinished):
            home_at(folder / _name_of(step)).remove()
