"""A Lightning fit's training loaders, the size of its steps, and its place in the data."""

import pickle
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from ..._torch.internals import replace_batch_sampler
from ..._training import seeds
from ..._training.dealer import IN_TURN, Branches
from .. import dealing, loaders, step_size
from ..clock import Clock
from . import hooks
from .lightning_plateaus import Plateaus

KEY, VERSION = "isoshard_data", 2

_HOOKS_IN_A_STEP = ("training_step", "backward", "on_after_backward", "on_train_batch_end")
_AT_THE_END: dict[str, Any] = {"max_size_cycle": "cycle", "max_size": "pad"}


def place_of(trainer: Any) -> tuple[int, int]:
    options = trainer.distributed_sampler_kwargs or {}
    return options.get("rank", 0), options.get("num_replicas", 1)


def _is_a_plain_shuffle(order: Any) -> bool:
    is_random = type(order) is RandomSampler and not order.replacement and order.generator is None
    return is_random and len(order) == len(order.data_source)


class Fit:
    """One call of `fit`."""

    def __init__(self, clock: Clock, trainer: Any, path: Any, weights_only: bool | None, last: "Fit | None") -> None:
        self._clock, self._trainer = clock, weakref.proxy(trainer)
        self.path, self._weights_only = path, weights_only
        self._accumulation: int = trainer.accumulate_grad_batches
        self._size: step_size.StepSize | None = None
        # Lightning counts an epoch as done when `max_steps` ends it early.
        self._epochs_behind: int = last._epochs_behind if last else 0
        self._plateaus = Plateaus()
        self._epoch: int | None = None
        self._resumed_epoch: int | None = None

    def size(self) -> step_size.StepSize | None:
        """None if the script steps its optimizers itself."""
        trainer = self._trainer
        if self._size is None and trainer.lightning_module.automatic_optimization:
            self._size = self._size_from(trainer._checkpoint_connector._loaded_checkpoint or self._read_early())
            has_schedule = any(type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks)
            if has_schedule and self._size.micro_batches > 1:
                raise RuntimeError(
                    "isoshard: GradientAccumulationScheduler sets each rank's accumulation, so a step would depend on "
                    "the ranks. Remove it. To change the step's size, resume with another --micro-batches."
                )
        return self._size

    def deal(self, loader: Any) -> Any:
        own = dealing.with_batch_sampler(loader)
        batches: Any = own.batch_sampler
        if is_shuffled := type(batches) is BatchSampler and _is_a_plain_shuffle(batches.sampler):
            # On several ranks Lightning shuffles in this way, so a step has the samples that it would have had.
            sampler: DistributedSampler[int] = DistributedSampler(own.dataset, 1, 0)
            replace_batch_sampler(own, BatchSampler(sampler, batches.batch_size, batches.drop_last))
        dealer = dealing.deal(own, self._clock.run, *place_of(self._trainer))
        dealer.seed_attribute, dealer.counts_waves = "seed" if is_shuffled else None, False
        dealer.limit = 0  # Lightning begins a pass at once, before the epoch and its place are known.
        vars(own)[loaders.ANNOUNCED] = place_of(self._trainer)
        return own

    def open_loaders(self) -> None:
        for dealer in self._dealers:
            dealer.limit = dealer.limit or None

    def begin_epoch(self, loop: Any) -> None:
        """Collective."""
        trainer, done, size = self._trainer, loop.batch_progress.current.ready, self.size()
        epoch, length = trainer.fit_loop.epoch_progress.current.processed, trainer.num_training_batches
        if self._resumed_epoch is not None:
            self._epochs_behind, self._resumed_epoch = epoch - self._resumed_epoch - (0 if done else 1), None
        self._epoch, seed = epoch - self._epochs_behind, self._clock.settle_seed()
        self._plateaus.begin_epoch(trainer)
        at_the_end = _AT_THE_END.get(trainer.fit_loop._combined_loader._mode) if len(self._dealers) > 1 else None
        if at_the_end and any(dealing.length_of(dealer) is None for dealer in self._dealers):
            raise RuntimeError(
                "isoshard: one of several training loaders has no length, so the others cannot be dealt beside it. "
                "Give its dataset a __len__, or combine them with CombinedLoader(mode='min_size')."
            )
        branches = self._branches()
        for number, dealer in enumerate(self._dealers):
            dealer.epoch, dealer.seed = self._epoch, seeds.derive("loader", seed, number) if number else seed
            dealer.micro_batches, dealer.is_checked = size and size.micro_batches, True  # type: ignore[assignment]
            dealer.first, dealer.at_its_end, dealer.branches = done, at_the_end or "stop", branches
            dealer.limit = None if length == float("inf") else length

    def wave_at(self, place: int) -> range:
        return min((dealer.wave_at(place) for dealer in self._dealers), key=len)

    def turn_in(self, wave: range) -> dealing.Turn:
        return min((dealer.turn_in(wave) for dealer in self._dealers), key=lambda turn: turn.count)

    def saved(self) -> dict[str, Any]:
        size, plateaus = self._size and self._size.saved, self._plateaus.saved(self._trainer)
        return {KEY: {"version": VERSION, "epoch": self._epoch, "size": size, "plateaus": plateaus}}

    def resume(self, checkpoint: dict[str, Any]) -> None:
        """Changes the checkpoint's counters before Lightning reads them."""
        saved, size = checkpoint.get(KEY, {}), self.size()
        if size is not None and size.micro_batches != (kept := self._size_from(checkpoint).micro_batches):
            raise RuntimeError(
                f"isoshard: the checkpoint's steps have {kept} micro-batches. Pass --micro-batches {kept}."
            )
        self._resumed_epoch = saved.get("epoch")
        self._plateaus.resume(saved.get("plateaus", []), self._clock.findings)
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        # Version 1 counted one rank's batches.
        before = progress["current"]["ready"]
        place = before * saved["ranks"] if saved.get("version") == 1 else before
        if not progress["is_last_batch"]:  # A checkpoint has no gradients, so a step that had begun is run again.
            place -= place % (size.micro_batches if size else place_of(self._trainer)[1])
        for span in ("current", "total"):
            progress[span] = {stage: max(0, count + place - before) for stage, count in progress[span].items()}

    @property
    def _dealers(self) -> list[dealing.DealtBatches]:
        combined = self._trainer.fit_loop._combined_loader
        return dealing.dealers_of(combined.flattened if combined is not None else ())

    def _branches(self) -> Branches:
        """Beside a stream, the other loaders would not know how many batches the last step has."""
        trainer, lengths = self._trainer, [dealing.length_of(dealer) for dealer in self._dealers]
        owners = [trainer.lightning_module, *trainer.callbacks]
        if (len(lengths) > 1 and None in lengths) or hooks.may_read_gradients(owners, _HOOKS_IN_A_STEP):
            return IN_TURN
        return self._clock.branches_for(trainer.lightning_module, place_of(trainer)[1])

    def _size_from(self, checkpoint: dict[str, Any]) -> step_size.StepSize:
        saved = checkpoint.get(KEY, {"version": VERSION})
        if saved["version"] not in (1, VERSION):
            raise RuntimeError(f"isoshard: the checkpoint's '{KEY}' has version {saved['version']}. Upgrade isoshard.")
        ranks = place_of(self._trainer)[1]
        return step_size.choose_for_trainer(self._clock.run.micro_batches, self._accumulation, ranks, saved.get("size"))

    def _read_early(self) -> dict[str, Any]:
        """A sharded model is loaded after `configure_optimizers`, which may already ask for the number of steps."""
        path = Path(self.path or "")
        file = path / "meta.pt" if self.path and path.is_dir() else path
        try:
            return dict(torch.load(file, "cpu", weights_only=self._weights_only, mmap=True)) if file.is_file() else {}
        except pickle.UnpicklingError:  # It has the script's own classes. If M is another, `resume` will say so.
            return {}
