"""Lets a trainer's adapter take the division by the rank count out of the sum, and put it into the loss.

The mean divides each gradient by W, after the trainer has divided the loss by its accumulation count A. Both round,
in ways that depend on W. Dividing the loss once by A·W, and summing, does not.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .._wrap.runtime.unit import Unit

_summed: "weakref.WeakKeyDictionary[Unit, int]" = weakref.WeakKeyDictionary()  # With the ranks of its mean.
_is_divided = ContextVar("losses are divided", default=False)


def take_over(units: Iterable[Unit], ranks: int, also_from_sums: bool = False) -> bool:
    """Makes the units sum. False if they are not on these ranks, or the script has chosen a divisor of its own."""
    units = list(units)
    allowed = (None, 1) if also_from_sums else (None,)

    def can_sum(unit: Unit) -> bool:
        factor = unit.core.behaviour().divide_factor
        # Experts lie on fewer ranks, and get their mean from a factor.
        is_an_experts_mean = factor == ranks and unit.model.root.core.behaviour().divide_factor != factor
        return is_an_experts_mean or (factor in allowed and unit.placing.mesh.size() == ranks)

    new = [unit for unit in units if unit not in _summed]
    if not units or not all(map(can_sum, new)):
        return False
    for unit in new:
        unit.configure(divide_factor=1.0)
        _summed[unit] = ranks
    return True


@contextmanager
def losses_are_divided() -> Iterator[None]:
    token = _is_divided.set(True)
    try:
        yield
    finally:
        _is_divided.reset(token)


def are_losses_divided() -> bool:
    return _is_divided.get()


def takes_the_mean(unit: Unit) -> bool:
    """Whether a backward that began now would be divided by the number of ranks."""
    return unit.core.behaviour().divide_factor is None or (unit in _summed and not are_losses_divided())


@contextmanager
def as_the_script_expects() -> Iterator[None]:
    """For a backward. If it goes round the trainer or the loop, its script still expects the mean over ranks."""
    units = [] if are_losses_divided() else [unit for unit in [*_summed] if unit.core.behaviour().divide_factor == 1]
    try:
        for unit in units:
            unit.configure(divide_factor=float(_summed[unit]))
        yield
    finally:
        for unit in units:
            unit.configure(divide_factor=1.0)
