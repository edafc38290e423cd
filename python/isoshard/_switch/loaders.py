"""Follows every `DataLoader`: seeds each batch by its place, and deals those of a `DistributedSampler`."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .._torch.internals import NEXT_INDEX, NEXT_PASS, LoaderIterator
from .._torch.patching import around, require_called
from .._training.dealer import in_turn
from .._training.fetching import SeededBatch, is_beside_training
from .._training.seeds import derive
from .._training.streams import digest_of
from .._wrap.runtime.model import live_units
from . import dealing
from .clock import Clock
from .findings import Finding
from .intake import DEAL_IT, Pass

_READING, _HAS_EPOCH = "_isoshard_reading", "_isoshard_has_epoch"
# A trainer's adapter sets this on a loader whose batches it announces itself. It holds the rank and their number.
ANNOUNCED = "_isoshard_announced"

_NOT_DEALT = Finding(
    "isoshard does not deal the loader, so its batches may depend on the ranks", DEAL_IT, allow="loader"
)
_NOT_FOR_TRAINING = Finding(
    "the training loader was started as for an evaluation, so isoshard has not dealt it",
    "Call its sampler's set_epoch first, and start it outside no_grad.",
    allow="loader",
)
_READ_BESIDE = Finding(
    "a second thread reads the loader, so a dataset or collator that draws random numbers races with the model",
    "Give the loader workers, or read it on the training thread.",
    allow="loader",
)


class _Reading:
    """One iterator's pass over its loader."""

    def __init__(self, loader: DataLoader[Any], clock: Clock, is_torchs: bool) -> None:
        self.is_stream, self._is_batched = isinstance(loader.dataset, IterableDataset), loader.batch_sampler is not None
        self._clock, self._read = clock, 0
        self._place: tuple[int, int] = vars(loader).get(ANNOUNCED, (0, 1))
        self._is_announced = ANNOUNCED in vars(loader)
        sampler = dealing.distributed_sampler_of(loader) if is_torchs and not self._is_announced else None
        has_epoch = sampler is not None and _HAS_EPOCH in vars(sampler)
        is_evaluating = not torch.is_grad_enabled() or (not has_epoch and are_models_evaluating())
        # Scripts put an evaluation's results back in order, as torch's sampler divides them.
        self._sampler = None if is_evaluating else sampler
        self.source = Pass(is_dealt=self._sampler is not None)
        self.source.place = None if sampler is None else (sampler.rank, sampler.num_replicas)
        if not self.source.is_dealt:
            self.source.findings.append(_NOT_DEALT if sampler is None else _NOT_FOR_TRAINING)
        if is_beside_training() and loader.num_workers == 0:
            self.source.findings.append(_READ_BESIDE)

        samples, batches = (0, 0) if self.is_stream else _sizes_of(loader)
        epoch = sampler.epoch if sampler is not None and has_epoch else None
        self.seed = clock.pass_seeds.take(self.source, samples, batches, epoch, is_evaluating, clock.run.likely_seed)
        self.indices = None if self._sampler is None else self._deal(loader, self._sampler)
        if self._sampler is not None and not is_beside_training():
            clock.note_start_of(self.source)

    def seeded(self, index: Any) -> Any:
        if isinstance(index, SeededBatch):
            # A MicroBatchSampler reads a whole step's batches, and marks their micro-batches itself.
            self._is_announced = True
            return index
        if self.is_stream:
            return index
        place, self._read = in_turn(*self._place, self._read), self._read + 1
        indices = list(index) if self._is_batched else [index]
        self.source.facts["seed"] = self.seed
        return SeededBatch(indices, derive("samples", self.seed, place, *map(_number_of, indices)), self._is_batched)

    def note_batch(self, batch: object) -> None:
        if self._sampler is not None:
            self._check_deal(self._sampler)
        if not self._is_announced:
            self._clock.note_batch(self.source, batch)

    def end(self, is_whole: bool) -> None:
        # One rank may look at a first batch alone, which must not change the seed of its next pass.
        if self._sampler is not None and not (is_whole or self.source.has_ended or self.source.has_trained):
            self._clock.pass_seeds.give_back(self.seed)
        self._clock.note_end_of(self.source, is_whole)

    def _deal(self, loader: DataLoader[Any], sampler: DistributedSampler[Any]) -> Iterator[Any]:
        self._place, batches = (sampler.rank, sampler.num_replicas), dealing.as_on_one_rank(loader, sampler)
        self._batches, self._waves = len(batches), len(loader)
        order = [sampler.seed if sampler.shuffle else None, sampler.epoch * sampler.shuffle, len(sampler.dataset)]  # type: ignore[arg-type]
        self.source.facts |= {"order": repr(order), "samples": dealing.digest_of_contents(loader.dataset)}
        return dealing.in_waves(iter(batches), *self._place, self._waves)

    def _check_deal(self, sampler: DistributedSampler[Any]) -> None:
        run, source, ranks = self._clock.run, self.source, sampler.num_replicas
        if run.engine is not None and self._place != (run.rank, run.ranks) and not source.findings:
            cause = "the DistributedSampler is for other ranks than the model's"
            source.findings.append(Finding(cause, "Give it the data-parallel rank and their number.", allow="loader"))
        if self._batches == self._waves * ranks:
            return
        cause = (
            f"the ranks do not divide the epoch's {self._batches} batches, so its last step is another than one rank's"
        )
        fix = "Use a number of samples that makes whole steps, or use isoshard.MicroBatchSampler."
        if source.given + 1 == self._waves:
            source.findings.append(Finding(cause, fix, allow="uneven-epoch"))
            source.note_short_wave(is_filler=in_turn(*self._place, source.given) >= self._batches)
        elif (
            source.given == 1
            and source.has_trained
            and run.rank == 0
            and not self._clock.findings.allows("uneven-epoch")
        ):
            warnings.warn(f"isoshard: this run will stop at the end of the epoch: {cause}. {fix}", stacklevel=4)


def watch(clock: Clock) -> None:
    def begin(start: Callable[..., None], iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        members = vars(iterator)
        # With workers, torch resets an iterator that it has only just made.
        if _READING not in members or not kwargs.get("first_iter", args[:1] == (True,)):
            if _READING in members:
                members[_READING][1]()
            reading = _Reading(loader, clock, _is_torchs(iterator))
            members[_READING] = reading, weakref.finalize(iterator, reading.end, False)
            members[_READING][1].atexit = False
        reading = members[_READING][0]
        with (
            clock.sampling(),
            nullcontext() if reading.is_stream else _seeding_workers(loader, reading.seed),
        ):
            start(iterator, loader, *args, **kwargs)

    around(LoaderIterator, "__init__")(begin)
    around(LoaderIterator, NEXT_PASS)(begin)

    @around(LoaderIterator, NEXT_INDEX, is_checked=True)
    def _(next_index: Callable[[Any], Any], iterator: Any) -> Any:
        if _READING not in vars(iterator):
            return next_index(iterator)
        reading = vars(iterator)[_READING][0]
        with clock.sampling():
            return reading.seeded(next_index(iterator) if reading.indices is None else next(reading.indices))

    @around(LoaderIterator, "__next__")
    def _(next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        if _READING not in vars(iterator):
            return next_batch(iterator)
        reading = vars(iterator)[_READING][0]
        try:
            batch = next_batch(iterator)
        except StopIteration:
            reading.end(is_whole=True)
            raise
        if _is_torchs(iterator):
            require_called("torch", f"{LoaderIterator.__name__}.{NEXT_INDEX}")
        reading.note_batch(batch)
        return batch

    @around(DistributedSampler, "set_epoch")
    def _(set_epoch: Callable[[Any, int], None], sampler: Any, epoch: int) -> None:
        vars(sampler)[_HAS_EPOCH] = True
        set_epoch(sampler, epoch)


@contextmanager
def _seeding_workers(loader: DataLoader[Any], seed: int) -> Iterator[None]:
    """Torch would draw their seed from the script's generator, and a resumed run starts its passes at other times."""
    own = loader.generator
    loader.generator = own or torch.Generator().manual_seed(seed)
    try:
        yield
    finally:
        loader.generator = own


def _sizes_of(loader: DataLoader[Any]) -> tuple[int, int]:
    """Its samples and its batches. A sampler with no length never ends."""
    samples = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
    return samples, sys.maxsize if (batches := dealing.length_of(loader)) is None else batches


def _is_torchs(iterator: object) -> bool:
    """Another library's iterator may keep its own account of the sampler."""
    return type(iterator).__module__ == LoaderIterator.__module__


def are_models_evaluating() -> bool:
    units = [unit for unit in [*live_units.values()] if any(entry.stored.requires_grad for entry in unit.entries)]
    roots = {unit.model.root for unit in units}
    return bool(roots) and not any(module.training for root in roots for module in root.modules)


def _number_of(index: Any) -> int:
    """A sampler may give any key that its dataset takes."""
    return int(index) if isinstance(index, Integral) else int(digest_of(index), 16)
