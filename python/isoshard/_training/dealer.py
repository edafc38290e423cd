"""Tells units which micro-batch runs next. Samplers, loops, trainers and pipelines all go through it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from .. import _C
from .._wrap.runtime.reduction_tree import FanIn, tree_from
from .._wrap.runtime.unit import Unit


class Switch(Protocol):
    """What this layer asks of reproducible mode."""

    def marked(self, seed: Callable[[int], int], k: int | None, is_filler: bool) -> AbstractContextManager[None]: ...
    def settle_seed(self) -> int: ...
    def object_to(self, cause: str, fix: str) -> None: ...


switch: Switch | None = None


class Dealer:
    """The engine's `Step` for each model among the units. An index counts this rank's micro-batches in the step.

    `count` micro-batches are dealt to the ranks of `engine`, by the branches of `fan_in`. Without those, and on other
    ranks, a model numbers its micro-batches itself.
    """

    def __init__(
        self, units: Iterable[Unit], engine: _C.Engine | None = None, count: int | None = None, fan_in: FanIn = ()
    ) -> None:
        self._units = list(units)
        cores = defaultdict(list)
        for unit in self._units:
            cores[unit.model.root.engine].append(unit.core)
        self.steps = {
            own: _C.Step(own, model, count if own is engine else None, tree_from(fan_in))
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
