"""`Checkpoints`."""

import functools
import itertools
import operator
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._wrap.runtime.ranks import Ranks
from . import names, optimizers, snapshots
from .contents import whole_job
from .loading import load_on
from .runs import Run, name_of
from .saving import BackgroundSave, Save
from .signals import Preemption, doing
from .storage.locations import Remote, locate
from .storage.manifest import Damaged
from .writing import HostCopies


class Checkpoints:
    """Numbered checkpoints in a folder or at a URL, of which the last `keep` are kept.

    Every rank of the job makes one, and calls its methods together. Call `save` after every step: it saves each
    `every`-th, and also the first after one of `signals`. It then ends the job with `SystemExit`.

    It removes and replaces only the steps of its own run. `load_latest` continues the run that it finds. Under
    `isoshard run --snapshots`, `save` also takes the snapshots, and `load_latest` resumes from them.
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
        self._copies = HostCopies()
        self._pending: BackgroundSave | None = None
        self._run = Run(self._folder)
        self._keeper: snapshots.Keeper | None = None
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
            ranks = whole_job(modules, "a save")
            is_due, number = self._agree(ranks, step, force or step % self._every == 0)
            if is_due or number is not None:
                self._wait()
                if self.step is None:
                    ranks.first(lambda: self._run.follow(modules))
                ranks.first(lambda: self._run.claim(step, may_be_behind=self.step is None or step < self.step))
                save = Save(self._folder / name_of(step), ranks, modules, listed, extra, self._run.name)
                self._carry_out(save, ranks, step, background and number is None)
            if self._keeper is not None and number is None:
                self._keeper.after_step(step, modules, listed, lambda: ({"run": self._run.name}, extra))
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
        *,
        weights_only: bool = True,
    ) -> Any:
        """Loads the newest whole checkpoint, and returns its `extra`. It returns `None` if there is no checkpoint.

        A damaged one is passed over with a warning, unless all are damaged. `weights_only` is as in `load`.
        """
        modules, listed = names.modules_in(model), optimizers.listed(optimizer)
        self.wait()
        ranks = whole_job(modules, "a load")
        steps = ranks.first(self._run.steps_to_resume_from)
        # Only the first load resumes. A later one goes back to a checkpoint.
        keeper = None if self._keeper else snapshots.begin(str(self._folder), is_trainers=False)
        if keeper is None:
            return self._load_newest(ranks, steps, modules, listed, weights_only)
        self._keeper, found = keeper, keeper.found
        if found is None or any(step > found.step for step in steps):
            extra = self._load_newest(ranks, steps, modules, listed, weights_only)
            keeper.start_at(self.step)
        else:
            extra = keeper.load(modules, listed, weights_only)
            self.step, self._run.name = found.step, found.place["run"]
        return extra

    def _load_newest(
        self,
        ranks: Ranks,
        steps: list[int],
        modules: list[nn.Module],
        listed: list[torch.optim.Optimizer],
        weights_only: bool,
    ) -> Any:
        for step, earlier in itertools.zip_longest(steps, steps[1:]):
            try:
                extra = load_on(ranks, self._folder / name_of(step), modules, listed, weights_only)
            except Damaged as error:
                if earlier is None:
                    raise Damaged(f"{error}\nNo checkpoint in {self._folder} is whole.") from error
                ranks.first(functools.partial(self._run.pass_over, step, earlier))
                warnings.warn(f"{error}\nAn earlier step is loaded in its place.", stacklevel=2)
            else:
                self._run.follow(modules, is_resume=True)
                self.step = step
                return extra
        ranks.each(self._run.require_no_steps)
        return None

    def _agree(self, ranks: Ranks, step: int, is_due: bool) -> tuple[bool, int | None]:
        """Also returns a signal that any rank has received."""
        has_failed = self._pending is not None and self._pending.task.done() and bool(self._pending.task.exception())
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
            except RuntimeError as error:  # An earlier failure must not cost the last chance to save.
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

    def _carry_out(self, save: Save, ranks: Ranks, step: int, background: bool) -> None:
        rotate = functools.partial(self._run.rotate, step, self._keep)
        if background:
            try:
                with save.explaining():
                    save.begin(self._copies)
            except BaseException:
                save.discard()
                raise
            self._pending = BackgroundSave(save, ranks, rotate)
        else:
            save.carry_out()
            ranks.first(rotate)
        self.step = step
