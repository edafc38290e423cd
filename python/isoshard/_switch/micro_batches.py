"""`micro_batches`."""

import json
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._torch.pytrees import tensors_in
from .._training.dealer import Dealer
from .._wrap.runtime import listeners
from .._wrap.runtime.model import live_units, named_units
from .._wrap.runtime.unit import Unit
from . import scaling
from .clock import Clock, running_clock

_MOST = 1 << 40
_BY_INDEX = "Make each micro-batch from the step's number and k alone, or read the step's batches before the loop."


def micro_batches(model: nn.Module | Sequence[nn.Module], count: int) -> "MicroBatches":
    """In reproducible mode, a loop over it gives what `for k in range(count)` gives in one process.

        for k in (step := isoshard.micro_batches(model, 8)):
            loss = loss_of(batches[k]) / 8
            loss.backward()
            step.add_loss(loss)
        print(step.total_loss())

    Loop on every rank. Each runs its own share, with random numbers that are seeded by the step and k, and gradients
    are summed. A rank that has no micro-batch left runs a filler: a real k again, whose gradients are dropped. The body
    must depend only on the step and k.
    """
    if (clock := running_clock()) is None:
        raise RuntimeError(
            "isoshard: micro_batches needs reproducible mode. Start the script with `isoshard run --reproducible`, or "
            "call isoshard.reproducible() before building the model."
        )
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= operator.index(count) <= _MOST:
        raise ValueError(f"isoshard: the count of micro-batches is {count!r}. Give a whole number from 1 to 2**40.")
    modules = list(model) if isinstance(model, list | tuple) else [model]
    if not (units := named_units(*(module for module in modules if isinstance(module, nn.Module)))):
        raise ValueError(
            f"isoshard: micro_batches found no unit in this {type(model).__name__}. Pass the model, after wrapping it "
            "with fully_shard or replicate."
        )
    return MicroBatches(clock, next(iter(units)).model.root, operator.index(count))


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
        with clock.dealing(self._root, self._count) as loop:
            for unit in units:
                scaling.take_over([unit], engine.ranks)
            dealer = Dealer(units, engine, self._count)
            self._step = step = dealer.steps[engine]
            inputs = _Inputs(is_on=engine.ranks > 1 and self._count > 1 and clock.steps_seen == 0)
            backwards, batches_before = [], clock.batches_loaded

            @contextmanager
            def running(index: int, k: int) -> Iterator[None]:
                is_filler = step.micro_batch(index) >= self._count
                with (
                    clock.marked(lambda _: clock.run.seed_for("micro-batch", k, *([loop] if loop else []))),
                    dealer.running(index, is_filler),
                    scaling.losses_are_divided(),
                    inputs.watching(is_filler),
                ):
                    yield
                    backwards.append(clock.backwards)

            for index in range(len(self)):
                with running(index, k := step.micro_batch(index) % self._count):
                    yield k
            self._require_alike(backwards, has_loaded=clock.batches_loaded != batches_before)
            if inputs.are_alike_on(engine, self._count):
                # So would those of an iterator that each rank advances. Running one k again tells which it is.
                with running(len(self), 0):
                    yield 0
                inputs.require_repeated(engine)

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

    def _require_alike(self, backwards: list[int], has_loaded: bool) -> None:
        own = json.dumps([self._count, backwards, has_loaded]).encode()
        reports = map(json.loads, set(self._root.engine.share("the end of micro_batches", own)))
        counts, by_rank, have_loaded = zip(*reports, strict=True)
        if len(set(counts)) > 1:
            raise RuntimeError(
                f"isoshard: ranks gave micro_batches the counts {sorted(set(counts))}. Give all the step's total."
            )
        if any(each != by_rank[0] for each in by_rank):
            raise RuntimeError(
                "isoshard: in micro_batches, some micro-batches had more backwards than others that ran at the same "
                "time. Run the same number for every k. To leave one out, multiply its loss by zero."
            )
        if any(have_loaded) and self._root.engine.ranks > 1:
            raise RuntimeError(
                f"isoshard: the body of micro_batches reads a DataLoader, so its batch depends on the rank. {_BY_INDEX}"
            )


class _Inputs:
    """Fingerprints of what the model is given first in each micro-batch. Taking them makes the host wait."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._real: list[list[int]] = []
        self._last: list[int] | None = None
        self._first: list[int] = []

    @contextmanager
    def watching(self, is_filler: bool) -> Iterator[None]:
        self._last = None
        listeners.of_models.extend([self] * self._is_on)
        try:
            yield
        finally:
            if self._is_on:
                listeners.of_models.remove(self)
        self._real += [] if is_filler else [self._last or []]

    def before_forward(self, root: Unit, arguments: Any) -> None:
        if self._last is None:
            plain = (t for t in tensors_in(arguments) if type(t) is Tensor and t.layout == torch.strided)
            self._last = [_C.fingerprint(t.detach()) for t in plain if not t.is_meta and not t.is_nested]

    def after_forward(self, output: Any) -> None: ...

    def before_gradients_change(self) -> None: ...

    def are_alike_on(self, engine: _C.Engine, count: int) -> bool:
        """Collective. Whether every rank's first micro-batch had the same inputs, unless all the step's had."""
        if not self._is_on:
            return False
        by_rank = [json.loads(text) for text in engine.share("micro_batches' inputs", json.dumps(self._real).encode())]
        self._first = by_rank[0][0]
        is_constant = len(by_rank[0]) > 1 and all(each == self._first for each in by_rank[0])
        return bool(self._first) and not is_constant and all(own[0] == self._first for own in by_rank[:count])

    def require_repeated(self, engine: _C.Engine) -> None:
        """Collective."""
        if b"0" in engine.share("micro_batches' inputs", b"%d" % (self._last == self._first)):
            raise RuntimeError(
                "isoshard: the body of micro_batches gave the model other inputs when it ran the same k again, as an "
                f"iterator does, and all ranks trained on the same data. {_BY_INDEX}"
            )
