"""`micro_batches`."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from .. import _C
from .._training.dealer import IN_TURN, Dealer, branches_for
from .._wrap.runtime.model import live_units, named_units
from .._wrap.runtime.unit import Unit
from . import scaling
from .clock import Clock, running_clock

_MOST = 1 << 40


def micro_batches(model: nn.Module | Sequence[nn.Module], count: int) -> "MicroBatches":
    """In reproducible mode, a loop over it gives what `for k in range(count)` gives in one process.

        for k in (step := isoshard.micro_batches(model, 8)):
            loss = loss_of(batches[k]) / 8
            loss.backward()
            step.add_loss(loss)
        print(step.total_loss())

    Loop on every rank. Each runs its own share, with random numbers that are seeded by the step and k, and gradients
    are summed. A rank that has no micro-batch left runs a filler: a real k again, whose gradients are dropped. The body
    must depend only on the step and k, and `.grad` is defined only after the loop.
    """
    if (clock := running_clock()) is None:
        raise RuntimeError(
            "isoshard: micro_batches needs reproducible mode. Start the script with `isoshard run --reproducible`, or "
            "call isoshard.reproducible() before building the model."
        )
    count = checked_count(count)
    modules = list(model) if isinstance(model, list | tuple) else [model]
    if not (units := named_units(*(module for module in modules if isinstance(module, nn.Module)))):
        raise ValueError(
            f"isoshard: micro_batches found no unit in this {type(model).__name__}. Pass the model, after wrapping it "
            "with fully_shard or replicate."
        )
    return MicroBatches(clock, next(iter(units)).model.root, count)


def checked_count(count: int) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= operator.index(count) <= _MOST:
        raise ValueError(f"isoshard: the count of micro-batches is {count!r}. Give a whole number from 1 to 2**40.")
    return operator.index(count)


class MicroBatches:
    """This rank's share of one step."""

    def __init__(self, clock: Clock, root: Unit, count: int) -> None:
        self._clock, self._root, self._count = clock, root, count
        self._step: _C.Step | None = None

    def __len__(self) -> int:
        """How many times the loop's body runs on each rank."""
        return -(-self._count // self._root.engine.ranks)

    def __iter__(self) -> Iterator[int]:
        clock, engine = self._clock, self._root.engine
        units = [unit for unit in [*live_units.values()] if not unit.is_fake]
        with clock.looping(self._root, self._count) as (seed_for, first, checks):
            for unit in units:
                scaling.take_over([unit], engine.ranks)
            # The first loop's checks, and one rank's `.grad` in the loop's body, need the micro-batches in turn.
            may_defer = clock.loops.has_checked_inputs and 1 < engine.ranks < self._count and torch.is_grad_enabled()
            by = branches_for(units, engine) if may_defer and not clock.has_pipelined else IN_TURN
            dealer = Dealer(units, engine, self._count, by.without_fillers(self._count, engine.ranks))
            self._step = step = dealer.steps[engine]

            def run(index: int, k: int) -> Iterator[int]:
                is_filler = step.micro_batch(index) >= self._count
                with (
                    clock.marked(lambda _: seed_for(k), first + k, is_filler),
                    dealer.running(index, is_filler),
                    scaling.losses_are_divided(),
                    nullcontext() if checks is None else checks.watching(),
                ):
                    yield k

            for index in range(len(self)):
                yield from run(index, step.micro_batch(index) % self._count)
            if checks is not None:
                checks.require_alike()
            if checks is not None and checks.suspects_an_iterator():
                yield from run(len(self), 0)
                checks.require_repeated()

    def add_loss(self, loss: Tensor | float) -> None:
        """Adds this micro-batch's loss to the step's, unless it is a filler. The host does not wait for a GPU."""
        self._begun().add_loss(loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64))

    def total_loss(self) -> float:
        """What to log: the sum of the losses of all the step's micro-batches. Call it on every rank, after the loop."""
        return self._begun().total_loss()

    def _begun(self) -> _C.Step:
        if self._step is None:
            raise RuntimeError("isoshard: the loop over these micro-batches has not begun. Keep the object, and loop.")
        return self._step
