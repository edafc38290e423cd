"""How the layers above hear of what units do. Each adds itself to one of these lists."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import nn

from ..parameters.placing import Placing


class UnitListener(Protocol):
    """Hears of every forward of every unit. `after_forward` gets what `before_forward` returned, even after a fault."""

    def before_forward(self, unit: Any, module: nn.Module) -> Any: ...
    def after_forward(self, token: Any, output: Any) -> None: ...


class ModelListener(Protocol):
    """Hears of every forward of every outermost unit, and of clipping."""

    def before_forward(self, root: Any, arguments: Any) -> None: ...
    def after_forward(self, output: Any) -> None: ...
    def before_gradients_change(self) -> None: ...


# Each gets the modules that are about to become a unit, their placing, and the parameters that it will ignore.
before_wrapping: list[Callable[[list[nn.Module], Placing, list[nn.Parameter]], None]] = []
# Each gets the new unit.
after_wrapping: list[Callable[[Any], None]] = []
of_units: list[UnitListener] = []
of_models: list[ModelListener] = []


@contextmanager
def silenced() -> Iterator[None]:
    """No listener hears of a forward and a backward in here, which are no part of training."""
    before = of_units[:], of_models[:]
    of_units.clear()
    of_models.clear()
    try:
        yield
    finally:
        of_units[:], of_models[:] = before
