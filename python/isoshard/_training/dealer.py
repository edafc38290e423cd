"""Tells units which micro-batch runs next. Samplers, loops, trainers and pipelines all go through it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from .. import _C
from .._wrap.runtime.reduction_tree import FanIn, fan_in_of, tree_from
from .._wrap.runtime.unit import Unit


class Switch(Protocol):
    """What this layer asks of reproducible mode."""

    def marked(self, seed: Callable[[int], int], k: int | None, is_filler: bool) -> AbstractContextManager[None]: ...
    def settle_seed(self) -> int: ...
    def object_to(self, cause: str, fix: str) -> None: ...


switch: Switch | None = None


class Branches(NamedTuple):
    """What a step may be dealt by, as for the engine's `Deal`. With no tree, the ranks take micro-batches in turn."""

    fan_in: FanIn = ()
    ranks_per_host: int = 1
    shards: int = 1

    def deal(self, count: int, ranks: int) -> _C.Deal:
        return _C.Deal(tree_from(self.fan_in), count, ranks, self.ranks_per_host, self.shards)

    def without_fillers(self, count: int, ranks: int) -> "Branches":
        """Trainers count a step's batches wave by wave, so only the last wave may be short."""
        return IN_TURN if count % ranks else self


IN_TURN = Branches()


def branches_for(units: Iterable[Unit], engine: _C.Engine) -> Branches:
    """Collective. For the switch. One rank may have a model that the others lack, or have not yet collected it."""
    own = _branches_for(list(units), engine)
    return own if len(set(engine.share("the dealing of a step", repr(own).encode()))) == 1 else IN_TURN


def _branches_for(units: list[Unit], engine: _C.Engine) -> Branches:
    """Experts number their own terms, and an offloaded model has no room on its device for a branch."""
    trained = [unit for unit in units if any(entry.stored.requires_grad for entry in unit.entries)]
    on_engine = [unit for unit in units if unit.model.root.engine is engine]
    is_plain = all(group.engine is engine for unit in on_engine + trained for group in unit.groups)
    if not is_plain or len(set(map(fan_in_of, on_engine))) != 1 or any(unit.placing.cut.offloads for unit in trained):
        return IN_TURN
    return Branches(fan_in_of(on_engine[0]), engine.ranks_per_host, _C.Unit.most_shards([u.core for u in trained]))


class Dealer:
    """The engine's `Step` for each model among the units. An index counts this rank's micro-batches in the step.

    `count` micro-batches are dealt to the ranks of `engine`, `by` those branches. Without those, and on other
    ranks, a model numbers its micro-batches itself.
    """

    def __init__(
        self, units: Iterable[Unit], engine: _C.Engine | None = None, count: int | None = None, by: Branches = IN_TURN
    ) -> None:
        self._units = list(units)
        cores = defaultdict(list)
        for unit in self._units:
            cores[unit.model.root.engine].append(unit.core)
        self.steps = {
            own: _C.Step(own, model, count if own is engine else None, tree_from(by.fan_in), by.shards)
            for own, model in cores.items()
        }

    def begin(self, index: int, is_filler: bool) -> None:
        for step in self.steps.values():
            step.begin(step.micro_batch(index), is_filler)
        self._zero_outputs(is_filler)

    def end(self) -> None:
        for step in self.steps.values():
            step.end()
        self._zero_outputs(False)

    @contextmanager
    def running(self, index: int, is_filler: bool) -> Iterator[None]:
        try:
            self.begin(index, is_filler)
            yield
            for step in self.steps.values():
                step.finish(step.micro_batch(index))
        finally:
            self.end()

    def hold(self, index: int | None) -> None:
        """Backwards then add up on this rank, until `submit`. A negative index drops their gradients."""
        for step in self.steps.values():
            step.hold(index if index is None or index < 0 else step.micro_batch(index))

    def submit(self, index: int) -> None:
        for step in self.steps.values():
            step.submit(step.micro_batch(index))

    def _zero_outputs(self, is_filler: bool) -> None:
        """A rank's experts also serve other ranks' tokens, so their gradients stay. A filler's part is made zero."""
        for unit in self._units:
            root = unit.model.root
            if any(group.engine is not root.engine for group in unit.groups):
                root.zeroes_gradients = is_filler


def in_turn(rank: int, ranks: int, index: int) -> int:
    """The k of a rank's micro-batch, where nothing has dealt them in another way."""
    return _C.Deal(ranks).micro_batch(rank, index)
