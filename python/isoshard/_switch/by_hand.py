"""Scripts that update their weights without an optimizer."""

import weakref

from torch import Tensor

from .. import _C
from .._torch.internals import local_of
from .._wrap.runtime.model import live_units
from .clock import Clock
from .loop_checks import writes_to


class UpdatesByHand:
    """Such a script has no steps that isoshard can see, so it is checked whenever it has cleared its gradients."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last: tuple[weakref.ref[Tensor], weakref.ref[Tensor], int, int] | None = None

    def after_backward(self) -> None:
        units = [] if self._clock.steps_seen else [*live_units.values()]
        stored = next((entry.stored for unit in units for entry in unit.entries if entry.stored.grad is not None), None)
        self._last = None
        if stored is not None and (gradient := stored.grad) is not None:
            self._last = weakref.ref(stored), weakref.ref(gradient), writes_to(gradient), self._values_of(stored)

    def before_backward(self) -> None:
        if self._last is None or not self._clock.has_gradients or (stored := self._last[0]()) is None:
            return
        _, gradient, writes, values = self._last
        if self._values_of(stored) != values:
            raise RuntimeError(
                "isoshard: the script updates its weights with no torch.optim.Optimizer. In reproducible mode, batch "
                "norm gets its running statistics at an optimizer's step. Put the update in an Optimizer."
            )
        if stored.grad is None or stored.grad is not gradient() or writes_to(stored.grad) != writes:
            self._clock.check_step([], is_update=False)

    def _values_of(self, stored: Tensor) -> int:
        return _C.fingerprint(local_of(stored).detach().contiguous()) if self._clock.buffers.has_norms else 0
