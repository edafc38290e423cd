"""Deals the batches of a loader to the ranks."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from .._torch.internals import replace_batch_sampler
from .._training import own_generators, seeds
from .._training.dealer import IN_TURN, Branches
from .._training.fetching import SeededBatch, collating_like
from .._training.streams import digest_of
from .run import Run


@dataclass
class Turn:
    """One rank's micro-batch in a trainer's step."""

    number: int  # Among this rank's.
    count: int  # The step's micro-batches, over all ranks.
    rank: int
    ranks: int
    by: Branches

    def __post_init__(self) -> None:
        self.by = self.by.without_fillers(self.count, self.ranks)

    @property
    def is_filler(self) -> bool:
        return self.number * self.ranks + self.rank >= self.count

    @property
    def place(self) -> int:
        """Its batch's, in the step. A filler repeats a real batch of its wave."""
        if not self.is_filler:
            return self.by.deal(self.count, self.ranks).micro_batch(self.rank, self.number)
        return self.number * self.ranks + self.rank % (self.count - self.number * self.ranks)


class DealtBatches:
    """A batch sampler that gives each rank its batches of one process's pass over a loader.

    A batch's place is its index in that pass. A wave is the places by which the pass moves on when each rank takes a
    batch. It stops at the end of a step or of the pass, and ranks that it leaves without a batch get a filler. If the
    step is dealt by branches, the ranks' batches lie elsewhere in it. Its owner sets it up before each pass.
    """

    def __init__(self, source: Any, dataset: Any, run: Run, rank: int, ranks: int) -> None:
        self.source, self._dataset, self._run, self.rank, self.num_processes = source, dataset, run, rank, ranks
        self.batch_size: int | None = getattr(source, "batch_size", None)
        self.sampler = self  # Trainers look there for `set_epoch`.
        self.epoch = 0
        self.micro_batches: int | None = None  # In a step. Without it, only the last wave is short.
        self.branches = IN_TURN
        self.seed = 0  # Of the pass. It is the same on all ranks.
        self.seed_attribute: str | None = None  # Where the source's sampler keeps a seed that ours should replace.
        self.follows_epoch = True  # Whether the epoch counts in the draws, beside `seed`.
        self.is_checked = False  # Whether a pass begins by comparing the ranks' data, which is collective.
        self.first = 0  # The place to go on from.
        # A pass beside others has their length. If its source ends sooner, it starts again, or gives None.
        self.limit: int | None = None
        self.at_its_end: Literal["stop", "cycle", "pad"] = "stop"
        self.counts_waves = True  # In its length. Otherwise that is one rank's.
        self._found_end: int | None = None
        self._generator = getattr(getattr(source, "sampler", None), "generator", None)
        self._generators_seed = 0 if self._generator is None else self._generator.initial_seed()

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.waves_before(len(self.source)) if self.counts_waves else len(self.source)

    def wave(self, index: int) -> range:
        """A stream's is known once it has been read."""
        steps, turn = divmod(index, self._turns)
        return self.wave_at(steps * self._step + turn * self.num_processes)

    def waves_before(self, place: int) -> int:
        steps, rest = divmod(place, self._step)
        return steps * self._turns + -(-rest // self.num_processes)

    def wave_at(self, place: int) -> range:
        return range(place, min(place + self.num_processes, self._step_at(place).stop))

    def turn_in(self, wave: range) -> Turn:
        step, ranks = self._step_at(wave.start), self.num_processes
        return Turn((wave.start - step.start) // ranks, len(step), self.rank, ranks, self.branches)

    def own_place(self, wave: range) -> int:
        return self._step_at(wave.start).start + self.turn_in(wave).place

    def __iter__(self) -> Iterator[SeededBatch]:
        seed, epoch, first = self.seed, self.epoch * self.follows_epoch, self.first
        batches, own, self._found_end = self._batches(seed, epoch), None, None
        step = self._step_at(0)
        while step:
            # The source draws from generators of its own, which are alike on all ranks.
            with seeds.restoring(seeds.States(on_host_only=True)):
                own.restore() if own else seeds.seed_all(seeds.mix(seed, epoch, "order"), on_host_only=True)
                read = list(itertools.islice(batches, len(step)))
                own = seeds.States(on_host_only=True)
            if self.is_checked and step.start == 0 and self._run.ranks > 1:
                self._require_alike(read[: self.num_processes])
            if len(read) < len(step):
                self._found_end = (step := step[: len(read)]).stop
            for place in [self.own_place(self.wave_at(at)) for at in step[:: self.num_processes] if at >= first]:
                yield SeededBatch(read[place - step.start], seeds.derive("batch", seed, epoch, place))
            step = self._step_at(step.start + self._step)

    def _step_at(self, place: int) -> range:
        start = place - place % self._step
        return range(start, min(end for end in (start + self._step, self.limit, self._found_end) if end is not None))

    @property
    def _step(self) -> int:
        return self.micro_batches or self.num_processes

    @property
    def _turns(self) -> int:
        return -(-self._step // self.num_processes)

    def _require_alike(self, batches: list[list[Any]]) -> None:
        """Collective. The indices alone would not show that the script has given each rank a part of the dataset."""
        with seeds.seeded(0, on_host_only=True), own_generators.seeded(own_generators.generators_in(self._dataset), 0):
            indices = batches[0][:1] if batches and self._dataset is not None else []
            read = getattr(self._dataset, "__getitems__", None)
            first = read(indices) if read and indices else [self._dataset[index] for index in indices]
        if len(set(self._run.share(digest_of([batches, first, length_of(self.source)])))) > 1:
            raise RuntimeError(
                "isoshard: the ranks' training loaders have different data. In reproducible mode, give every rank "
                "the whole dataset in the same order: isoshard deals each rank its own batches."
            )

    def _batches(self, seed: int, epoch: int) -> Iterator[list[Any]]:
        order = getattr(self.source, "sampler", None)
        for cycle in itertools.count():
            # An order must not depend on the passes that this process has made.
            shift = epoch if self.follows_epoch and not cycle else seeds.derive("cycle", seed, epoch, cycle)
            if self._generator is not None:
                self._generator.manual_seed((self._generators_seed + shift) % (1 << 64))
            for part in (self.source, order):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch if self.seed_attribute else self.epoch)  # type: ignore[union-attr]
            if self.seed_attribute is not None:
                setattr(order, self.seed_attribute, shift if cycle else seed)
            yield from map(list, self.source)
            if self.at_its_end != "cycle" or not len(self.source):
                break
        yield from itertools.repeat([]) if self.at_its_end == "pad" else ()


class _OneByOne(Dataset[Any]):
    """Hides a dataset's `__getitems__`, for a loader that does not batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]


def _of_the_first(collate: Callable[[Any], Any] | None, samples: list[Any]) -> Any:
    return samples[0] if collate is None else collate(samples[0])


def reading_all_of(batches: Iterable[Any]) -> DataLoader[Any]:
    collate = functools.partial(_of_the_first, None)
    return collating_like(DataLoader(_OneByOne([])), BatchSampler(batches, 1, False), collate)


def with_batch_sampler(loader: Iterable[Any]) -> DataLoader[Any]:
    """A new loader with one process's batches. Every rank reads all of a stream, and collates only its own batches."""
    if not isinstance(loader, DataLoader):
        return reading_all_of(loader)
    if isinstance(dealer := loader.batch_sampler, DealtBatches):  # Lightning leaves ours in a script's CombinedLoader.
        replace_batch_sampler(loader := copy.copy(loader), dealer.source)
    sampler, is_stream = distributed_sampler_of(loader), isinstance(loader.dataset, IterableDataset)
    order = loader.sampler if sampler is None else as_on_one_rank(loader, sampler)
    indices: Any = loader.dataset if is_stream else order
    if loader.batch_sampler is None:
        collate, dataset = functools.partial(_of_the_first, loader.collate_fn), _OneByOne(loader.dataset)
        return collating_like(loader, BatchSampler(indices, 1, False), collate, None if is_stream else dataset)
    if is_stream:
        return collating_like(loader, BatchSampler(indices, loader.batch_size or 1, loader.drop_last))
    batches = loader.batch_sampler if sampler is None else indices
    if hasattr(loader, "load_state_dict"):  # Its saved place would count one rank's batches.
        return collating_like(loader, batches, dataset=loader.dataset)
    own = copy.copy(loader)
    own.in_order = True  # Otherwise the workers' timing would order the batches.
    replace_batch_sampler(own, batches)
    return own


def deal(loader: DataLoader[Any], run: Run, rank: int, ranks: int) -> DealtBatches:
    """Changes the loader, which must be from `with_batch_sampler`."""
    # A dataset may open its files at its first sample, and workers that fork later must not share them.
    is_safe = not loader.num_workers or type(loader.dataset).__module__.startswith(("builtins", "datasets."))
    dealer = DealtBatches(loader.batch_sampler, loader.dataset if is_safe else None, run, rank, ranks)
    replace_batch_sampler(loader, dealer)
    return dealer


def dealer_of(loader: object) -> DealtBatches | None:
    """Accelerate may have put another batch sampler round it."""
    sampler = getattr(loader, "batch_sampler", None)
    while sampler is not None and not isinstance(sampler, DealtBatches):
        sampler = getattr(sampler, "batch_sampler", None)
    return sampler


def dealers_of(loaders: Iterable[object]) -> list[DealtBatches]:
    return [dealer for dealer in map(dealer_of, loaders) if dealer is not None]


def length_of(batches: object) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # It asks a stream for its length.
        return None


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
