"""Deals micro-batches by their place in the run, so that a step has the same ones on any number of ranks."""

import itertools
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset, Sampler

from .._wrap.api.controls import stock_fsdp_modules
from .._wrap.runtime.engines import default_device_type, default_mesh, engine_for, group_of, require_supported
from .._wrap.runtime.model import named_units
from .._wrap.runtime.reduction_tree import DEFAULT_FAN_IN, FanIn, fan_in_of, tree_from
from . import dealer, streams
from .fetching import SeededBatch, collating_like, train_on_this_thread
from .seeds import TorchStates, derive, mix, restoring, seed_torch

Batch = TypeVar("Batch")

_STATE_VERSION = 1

_has_dealt_steps = False


def has_dealt_steps() -> bool:
    """Whether this process has a sampler, whose `step.run` seeds each micro-batch."""
    return _has_dealt_steps


class Step(Generic[Batch]):
    """This rank's part of one optimizer step."""

    def __init__(
        self, number: int, batches: list[Batch], seeds: list[int], real_count: int, deal: "_Deal | None" = None
    ) -> None:
        self.number = number
        self.batches = batches[:real_count]  # A filler is not among them.
        self._all = list(zip(batches, seeds, strict=True))
        self._deal = deal

    def run(self, model: nn.Module) -> Iterator[tuple[int, Batch]]:
        """Yields each micro-batch with its index. Run one forward and one backward on each, or in
        reproducible mode several.

        Random numbers are seeded by the micro-batch's place in the run. If the last wave is short, this rank also
        gets a filler, whose gradients and losses count as absent. If the sampler has a `fan_in`, `.grad` is defined
        only after the last of them.
        """
        turns = self._dealer_for(model)
        for index, (batch, seed) in enumerate(self._all):
            is_filler = index >= len(self.batches)
            k = next((step.micro_batch(index) for step in turns.steps.values()), None)
            with _seeded(seed, k, is_filler), turns.running(index, is_filler):
                yield index, batch

    def _dealer_for(self, model: nn.Module) -> dealer.Dealer:
        has_filler, deal = len(self._all) > len(self.batches), self._deal
        if deal is None and not has_filler:
            return dealer.Dealer([])
        units = list(named_units(model))
        is_ours = bool(units) and not stock_fsdp_modules(model)
        trees = [fan_in_of(unit) for unit in units] + ([] if is_ours else [()])
        if deal is not None and not deal.fan_in:  # Dealing in turn fits the switch's default too.
            trees = [each for each in trees if each != DEFAULT_FAN_IN]
        if deal is not None and (other := next((each for each in trees if each != deal.fan_in), None)) is not None:
            raise RuntimeError(
                f"isoshard: the sampler has fan_in={deal.fan_in}, and the model's reduction tree is {other}. Give "
                "the same to set_reduction_tree and to the sampler."
            )
        if has_filler and not is_ours:
            raise RuntimeError(
                "isoshard: this step needs a filler, which only isoshard's own units can leave out. Wrap the model "
                "with isoshard, or use a number of micro-batches that the ranks divide."
            )
        if deal is None or not deal.fan_in:
            return dealer.Dealer(units if has_filler else [])
        engine = units[0].model.root.engine
        for unit in units:
            if (own := unit.model.root.engine) is not engine or (own.rank, own.ranks) != deal.place:
                raise RuntimeError(
                    f"isoshard: the sampler deals for {deal.place[1]} ranks, and '{unit.label}' lies on another mesh, "
                    f"of {own.ranks}. Give the sampler the model's mesh, or leave its fan_in out."
                )
        return dealer.Dealer(units, engine, deal.count, dealer.Branches(deal.fan_in))


@dataclass(frozen=True)
class _Deal:
    """How a step was dealt by a reduction tree."""

    fan_in: FanIn
    count: int
    place: tuple[int, int]  # The rank, and how many there are.


@contextmanager
def _seeded(seed: int, k: int | None, is_filler: bool) -> Iterator[None]:
    if (switch := dealer.switch) is not None:
        with switch.marked(lambda run_seed: derive("sampler", run_seed, seed), k, is_filler):
            yield
        return
    with restoring(TorchStates()):
        seed_torch(seed)
        yield


@dataclass(frozen=True)
class _Plan:
    """What decides each micro-batch. The number of ranks is not part of it."""

    samples: int | None  # A stream has no number.
    batch_size: int
    micro_batches: int
    seed: int
    shuffle: bool
    drop_last: bool


class MicroBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that gives micro-batch k of each step to rank k mod W.

        sampler = MicroBatchSampler(dataset, batch_size=4, micro_batches=8)
        for step in sampler.steps(DataLoader(dataset, batch_sampler=sampler)):
            for index, batch in step.run(model):
                ...

    `micro_batches` is the number in a step over all ranks. An epoch's last step may be short, unless `drop_last`.

    The dataset and the collator are seeded for each micro-batch, in workers too. An `IterableDataset` is read whole by
    every rank, in its own order. Pass `steps` a `DataLoader` that is made from it, with no sampler.

    With the model's `fan_in`, whole branches of its reduction tree go to one rank or one host where they fit, and
    gradients are exchanged only when a branch is complete. That changes no bit.
    """

    def __init__(
        self,
        dataset: Sized | IterableDataset[Any],
        batch_size: int,
        micro_batches: int,
        *,
        seed: int = 0,
        shuffle: bool | None = None,
        drop_last: bool = False,
        mesh: DeviceMesh | None = None,
        fan_in: Sequence[int] | None = None,
    ) -> None:
        for name, count in (("batch_size", batch_size), ("micro_batches", micro_batches)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"isoshard: {name} is {count!r}. Use a positive integer.")
        if not hasattr(seed, "__index__"):
            raise ValueError(f"isoshard: the sampler's seed is {seed!r}. Use a whole number.")
        self._stream = dataset if isinstance(dataset, IterableDataset) else None
        if self._stream is not None and shuffle:
            raise ValueError(
                "isoshard: the sampler cannot shuffle a stream. Leave shuffle unset, and shuffle the stream."
            )
        samples = None if isinstance(dataset, IterableDataset) else len(dataset)
        self._plan = _Plan(
            samples, batch_size, micro_batches, seed, self._stream is None if shuffle is None else shuffle, drop_last
        )
        self._fan_in = None if fan_in is None else tree_from(fan_in).fan_in
        self._position = streams.Position()
        per_step = batch_size * micro_batches
        if samples is not None:
            self.steps_per_epoch = samples // per_step if drop_last else -(-samples // per_step)
            if self.steps_per_epoch == 0:
                raise ValueError(f"isoshard: {samples} samples do not make one step of {per_step}. Use more data.")
        mesh = default_mesh(default_device_type()) if mesh is None else mesh
        require_supported(mesh)
        group = group_of(mesh)
        self._rank, self._ranks = 0 if group is None else group.rank(), mesh.size()
        self._mesh = mesh
        self._is_dealing_steps = False
        self._ranks_per_host = 1
        self._run_seeds: list[int] = []  # In reproducible mode it has the run's.

        self.next_step = 0  # Counted from the start of the run.
        global _has_dealt_steps
        _has_dealt_steps = True
        train_on_this_thread()

    @property
    def epoch(self) -> int:
        return self.next_step // self.steps_per_epoch if self._stream is None else self._position.epoch

    def steps(self, loader: Iterable[Batch], until: int | None = None) -> Iterator[Step[Batch]]:
        """The rest of this epoch's steps or, through as many epochs as it takes, those numbered below `until`.

        Iterate on every rank.
        """
        if self._stream is not None:
            yield from self._steps_of_stream(loader, until)
            return
        if getattr(loader, "batch_sampler", self) is not self or not getattr(loader, "in_order", True):
            raise ValueError("isoshard: the loader must be made with batch_sampler=sampler, and keep its order.")
        end = self._rest_of_epoch().stop if until is None else until
        self._meet(end)
        while self.next_step < end:
            numbers = self._rest_of_epoch()
            self._is_dealing_steps = True
            try:
                batches = iter(loader)
                # Some loaders start the sampler only when asked for a batch.
                batches = itertools.chain([next(batches)], batches)
            finally:
                self._is_dealing_steps = False
            for number in range(numbers.start, min(end, numbers.stop)):
                yield self._next_step_from(batches, self._count_in(number))

    def _steps_of_stream(self, loader: Iterable[Batch], until: int | None) -> Iterator[Step[Batch]]:
        plan = self._plan
        if not isinstance(loader, DataLoader) or loader.dataset is not self._stream or loader.batch_size is None:
            raise ValueError("isoshard: for a stream, the loader must be DataLoader(stream, collate_fn=..., ...).")
        if loader.batch_size not in (1, plan.batch_size) or loader.drop_last:
            raise ValueError(
                "isoshard: the loader batches the stream in its own way. Give batch_size and drop_last to the sampler."
            )
        self._meet(until)
        while until is None or self.next_step < until:
            start, read = self._position, deque[tuple[int, streams.Position]]()
            batches = iter(collating_like(loader, self._deal_stream(read, until)))
            for first in batches:
                count, self._position = read.popleft()
                yield self._next_step_from(itertools.chain([first], batches), count)
            if until is not None and self.next_step >= until:
                return
            if self._position is start and not start.steps_in_epoch:
                raise ValueError(
                    f"isoshard: in epoch {start.epoch}, the stream has too few samples for a step. Use more data, and "
                    "a stream that can be read again."
                )
            has_run, self._position = self._position is not start, streams.Position(start.epoch + 1)
            if until is None and has_run:
                return

    def _deal_stream(self, read: deque[tuple[int, streams.Position]], until: int | None) -> Iterator[SeededBatch]:
        """It tells the consumer of each step through `read`."""
        plan, first = self._plan, self.next_step
        steps = streams.steps_of(
            self._stream, self._position, plan.batch_size, plan.micro_batches, plan.seed, plan.drop_last
        )
        for number, (batches, position) in enumerate(
            itertools.islice(steps, None if until is None else until - first), first
        ):
            if number == first:
                self._require_same_on_all_ranks({"the digest of its next sample": streams.digest_of(batches[0][0])})
            read.append((len(batches), position))
            for k in self._share_of(len(batches)):
                yield SeededBatch(batches[k % len(batches)], self._data_seed(number, k))

    def _next_step_from(self, batches: Iterator[Batch], count: int) -> Step[Batch]:
        # The position moves with the consumer, not with a loader that reads ahead.
        number, self.next_step = self.next_step, self.next_step + 1
        share = self._share_of(count)
        seeds = [derive("micro-batch", self._plan.seed, number, k) for k in share]
        deal = None if self._fan_in is None else _Deal(self._fan_in, count, (self._rank, self._ranks))
        return Step(number, list(itertools.islice(batches, len(share))), seeds, sum(k < count for k in share), deal)

    def __iter__(self) -> Iterator[list[int]]:
        return self._deal(self._rest_of_epoch())

    def __len__(self) -> int:
        return sum(-(-self._count_in(number) // self._ranks) for number in self._rest_of_epoch())

    def state_dict(self) -> dict[str, Any]:
        """Saved in a step's loop body, it resumes after that step. It is the same on every rank."""
        position = {} if self._stream is None else {"position": asdict(self._position)}
        return {"version": _STATE_VERSION, "next_step": self.next_step, **asdict(self._plan), **position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise ValueError(f"isoshard: the sampler's state has version {state.get('version')}. Upgrade isoshard.")
        for name, value in asdict(self._plan).items():
            if state[name] != value:
                raise ValueError(
                    f"isoshard: the sampler was saved with {name}={state[name]} and now has {name}={value}, so it "
                    "would deal other data. Use the saved value, or set next_step yourself."
                )
        self.next_step = state["next_step"]
        self._position = streams.Position(**state.get("position", {}))

    def _meet(self, end: int | None) -> None:
        position = {"epoch": self._position.epoch, "steps_in_epoch": self._position.steps_in_epoch}
        self._require_same_on_all_ranks(
            {"next_step": self.next_step, **asdict(self._plan), **position, "until": end, "fan_in": self._fan_in}
        )
        self._ranks_per_host = engine_for(self._mesh).ranks_per_host if self._ranks > 1 else 1
        if dealer.switch is not None:
            self._run_seeds = [dealer.switch.settle_seed()]

    def _data_seed(self, step: int, place: int) -> int:
        return derive("batch", self._plan.seed, step, place, *self._run_seeds)

    def _require_same_on_all_ranks(self, facts: dict[str, object]) -> None:
        """Otherwise some samples would be dealt twice and others never."""
        if self._ranks == 1:
            return
        # A seed is mixed by its `repr`.
        mine = {name: repr(value) for name, value in facts.items()}
        first, *others = map(json.loads, engine_for(self._mesh).share("the sampler", json.dumps(mine).encode()))
        for rank, other in enumerate(others, 1):
            if name := next((name for name in first if first[name] != other[name]), None):
                raise RuntimeError(
                    f"isoshard: the sampler has {name}={first[name]} on rank 0 and {name}={other[name]} on rank "
                    f"{rank}. Give it the same dataset, seed and state on every rank: it deals each rank its own part."
                )

    def _rest_of_epoch(self) -> range:
        if self._stream is not None:
            raise TypeError("isoshard: the sampler of a stream has no length or indices. Use sampler.steps(loader).")
        return range(self.next_step, (self.epoch + 1) * self.steps_per_epoch)

    def _first_sample_of(self, step: int) -> int:
        return step % self.steps_per_epoch * self._plan.micro_batches * self._plan.batch_size

    def _count_in(self, step: int) -> int:
        left = (self._plan.samples or 0) - self._first_sample_of(step)
        return min(self._plan.micro_batches, -(-left // self._plan.batch_size))

    def _share_of(self, count: int) -> list[int]:
        """The k of each of this rank's micro-batches. One that is past the count is a filler's."""
        deal = dealer.Branches(self._fan_in or (), self._ranks_per_host).deal(count, self._ranks)
        return [deal.micro_batch(self._rank, index) for index in range(deal.turns)]

    def _deal(self, steps: range) -> Iterator[list[int]]:
        if not self._is_dealing_steps:
            raise RuntimeError(
                "isoshard: iterate over sampler.steps(loader), not over the loader. That is what marks fillers, seeds "
                "each micro-batch and moves on to the next epoch."
            )
        plan = self._plan
        assert plan.samples is not None
        generator = torch.Generator().manual_seed(mix(plan.seed, steps.start // self.steps_per_epoch))
        order = torch.randperm(plan.samples, generator=generator) if plan.shuffle else torch.arange(plan.samples)
        for step in steps:
            count = self._count_in(step)
            for place in self._share_of(count):
                first = self._first_sample_of(step) + place % count * plan.batch_size
                yield SeededBatch(order[first : first + plan.batch_size].tolist(), self._data_seed(step, place))
