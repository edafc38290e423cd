"""Deals the batches of a loader to the ranks in turn."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from .._torch.internals import replace_batch_sampler
from .._training import seeds
from .._training.dealer import in_turn
from .._training.fetching import SeededBatch, collating_like
from .._training.streams import digest_of
from .clock import Clock


class DealtBatches:
    """A batch sampler that gives batch i of one process's epoch to rank i mod W.

    Where the ranks do not divide the batches, the epoch ends with fillers. With `completes_last`, a short last batch is
    made up from the first.
    """

    def __init__(self, source: Iterable[list[Any]], clock: Clock, rank: int, ranks: int, completes_last: bool) -> None:
        self.source, self._clock = source, clock
        self._rank, self.num_processes, self._completes_last = rank, ranks, completes_last
        self.batch_size: int | None = getattr(source, "batch_size", None)
        self.sampler = self  # Trainers look there for `set_epoch`.
        self.epoch = 0
        self.seed_attribute: str | None = None  # Where the source's sampler keeps a seed that the run's should replace.
        self.waves_to_skip = 0  # In the next pass.
        self.fillers = 0  # In the last wave, once that has been read.
        self.last_batch: object = None  # This rank's in that wave, from when a trainer has it until it has another.
        order = getattr(source, "sampler", None)
        self._generator = getattr(order, "generator", None)
        self._generators_seed = None if self._generator is None else self._generator.initial_seed()

    @property
    def ends_with_filler(self) -> bool:
        return self._rank >= self.num_processes - self.fillers

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-len(self.source) // self.num_processes)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[SeededBatch]:
        """Collective."""
        seed, skipped = self._clock.settle_seed(), self.waves_to_skip
        self.fillers = self.waves_to_skip = 0
        if self.seed_attribute is not None:
            setattr(self.source.sampler, self.seed_attribute, seed)  # type: ignore[attr-defined]
        for number, wave in enumerate(self._waves(seeds.mix(seed, self.epoch, "order"))):
            if number == 0 and len(set(self._clock.run.share(digest_of(wave)))) > 1:
                raise RuntimeError(
                    "isoshard: the ranks' training loaders have different data. In reproducible mode, give every rank "
                    "the whole dataset in the same order: isoshard deals each rank its own batches."
                )
            self.fillers = self.num_processes - len(wave)
            if number >= skipped:
                place = in_turn(self._rank, self.num_processes, number)
                yield SeededBatch(wave[self._rank % len(wave)], seeds.derive("batch", seed, self.epoch, place))

    def _waves(self, seed: int) -> Iterator[list[list[Any]]]:
        """The source draws from generators of its own, which are alike on all ranks."""
        with seeds.seeded(seed, on_host_only=True):
            batches = self._batches()
            own = seeds.States(on_host_only=True)
        while True:
            with seeds.restoring(seeds.States(on_host_only=True)):
                own.restore()
                wave = list(itertools.islice(batches, self.num_processes))
                own = seeds.States(on_host_only=True)
            if not wave:
                return
            yield wave

    def _batches(self) -> Iterator[list[Any]]:
        # An epoch's order must not depend on the epochs that this process has run.
        if self._generator is not None and self._generators_seed is not None:
            self._generator.manual_seed((self._generators_seed + self.epoch) % (1 << 64))
        for part in (self.source, getattr(self.source, "sampler", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)  # type: ignore[union-attr]
        first: list[Any] = []
        for batch in map(list, self.source):
            first = first or batch
            missing = (self.batch_size or 0) - len(batch) if self._completes_last else 0
            yield batch + list(itertools.islice(itertools.cycle(first), max(0, missing)))


def can_deal(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None and getattr(loader, "in_order", True)


def as_map_style(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Every rank reads all of a stream, and collates only its own batches."""
    if not isinstance(loader.dataset, IterableDataset):
        return loader
    assert loader.batch_size is not None
    return collating_like(loader, BatchSampler(loader.dataset, loader.batch_size, loader.drop_last))


def deal(loader: DataLoader[Any], clock: Clock, rank: int, ranks: int, completes_last: bool = False) -> DealtBatches:
    """Changes the loader, which must be the caller's own."""
    assert loader.batch_sampler is not None
    dealt = DealtBatches(loader.batch_sampler, clock, rank, ranks, completes_last)
    replace_batch_sampler(loader, dealt)
    return dealt


def distributed_sampler_of(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    """The loader's, if it can be made to give one rank's batches. A subclass may divide samples in its own way."""
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    is_plain = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    is_sized = loader.batch_sampler is None or hasattr(loader.batch_sampler, "__len__")
    return sampler if is_plain and is_sized and getattr(loader, "in_order", True) else None  # type: ignore[return-value]


def as_on_one_rank(loader: DataLoader[Any], sampler: DistributedSampler[Any]) -> Any:
    """What would give the loader its indices there."""
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    if loader.batch_sampler is None:
        return whole
    batches: Any = copy.copy(loader.batch_sampler)
    batches.sampler = whole
    return batches


def in_waves(batches: Iterator[Any], rank: int, ranks: int, waves: int) -> Iterator[Any]:
    """This rank's batch of each wave. A filler repeats a real one."""
    for _ in range(waves):
        if wave := list(itertools.islice(batches, ranks)):
            last = wave
        yield last[rank % len(last)]


def digest_of_contents(dataset: object) -> str:
    """Tells datasets apart that were drawn from different seeds, without asking them for a sample."""

    def beginning_of(value: object, depth: int) -> object:
        if isinstance(value, Dataset) and depth:
            return [beginning_of(member, depth - 1) for member in getattr(value, "__dict__", {}).values()]
        if isinstance(value, list | tuple) and depth:
            return [beginning_of(each, depth - 1) for each in value[:8]]
        return value if isinstance(value, Tensor | np.ndarray | int | float) else None

    return digest_of(beginning_of(dataset, 5))
