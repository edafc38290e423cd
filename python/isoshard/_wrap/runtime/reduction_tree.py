"""A reduction tree as users write it, and as a model's units have it."""

import operator
from collections.abc import Iterable, Sequence

from ... import _C
from .unit import Unit

FanIn = tuple[int, ...]

DEFAULT_FAN_IN = _C.ReductionTree.by_default().fan_in  # Under the switch.


def tree_from(fan_in: Sequence[int]) -> _C.ReductionTree:
    try:
        if not isinstance(fan_in, tuple | list) or any(isinstance(width, bool) for width in fan_in):
            raise TypeError
        return _C.ReductionTree(list(map(operator.index, fan_in)))
    except TypeError:
        raise ValueError(
            f"isoshard: fan_in is {fan_in!r}. Give a tuple of positive whole numbers, such as (8,) for hosts of 8."
        ) from None
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def fan_in_of(unit: Unit) -> FanIn:
    return unit.core.reduction_tree().fan_in


def declare(units: Iterable[Unit], tree: _C.ReductionTree) -> None:
    _C.Unit.set_reduction_tree([unit.core for unit in units], tree)
