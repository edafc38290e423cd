"""What a script does to its gradients between two backwards, with no optimizer's step."""

import weakref
from typing import NamedTuple

from torch import Tensor

from .. import _C
from .._torch.internals import local_of
from .clock import Clock
from .findings import Finding
from .loop_checks import writes_to

_CHANGED = Finding(
    "the script clips or changes the gradients between two backwards of a step, where their sum depends on the ranks",
    "Do that after the step's last backward.",
    allow="gradients",
)


class _Look(NamedTuple):
    parameter: "weakref.ref[Tensor]"
    gradient: "weakref.ref[Tensor]"
    writes: int
    values: int  # The parameter's fingerprint, if an update by hand would matter.


class BetweenBackwards:
    """Clearing and clipping reach every parameter, so one will show them."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last: _Look | None = None

    def after_backward(self) -> None:
        units = [] if (opener := self._clock.opener) is None else opener.model.units
        entries = (entry for unit in units for entry in unit.entries)
        stored, self._last = next((entry.stored for entry in entries if entry.stored.grad is not None), None), None
        if stored is not None and (gradient := stored.grad) is not None:
            self._last = _Look(weakref.ref(stored), weakref.ref(gradient), writes_to(gradient), self._values_of(stored))

    def before_backward(self) -> None:
        clock, last = self._clock, self._last
        if last is None or not clock.has_gradients or (stored := last.parameter()) is None:
            return
        if self._values_of(stored) != last.values:
            raise RuntimeError(
                "isoshard: the script updates its weights with no torch.optim.Optimizer. In reproducible mode, batch "
                "norm gets its running statistics at an optimizer's step. Put the update in an Optimizer."
            )
        if (gradient := stored.grad) is not None and gradient is last.gradient() and writes_to(gradient) == last.writes:
            return
        if clock.is_marked and not (clock.current is not None and clock.current.shows_gradients):
            return
        # Clearing may be a step that is skipped, as after an overflow.
        if gradient is not None and local_of(gradient).any():
            clock.findings.add(_CHANGED)
        # A script with no optimizer has no other time at which it could be checked.
        if not clock.steps_seen and not clock.is_marked:
            clock.check_step([], is_update=False)

    def _values_of(self, stored: Tensor) -> int:
        matters = self._clock.buffers.has_norms and not self._clock.steps_seen
        return _C.fingerprint(local_of(stored).detach().contiguous()) if matters else 0
