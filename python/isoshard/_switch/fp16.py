"""Keeps fp16 exact in a loop that takes the mean over ranks.

Each of W ranks divides its loss by M/W, where one rank divides by M. So its backward has values that are W times as
large, and in fp16 that changes which of them underflow. A loss scaler can undo that, by running at 1/W of its scale.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler

from .._torch.internals import has_fp16_gradients, multiply_loss_scale
from .._torch.patching import around
from .._wrap.runtime import listeners
from .._wrap.runtime.unit import Unit
from . import scaling
from .clock import Clock
from .findings import Finding

# The attribute of a scaler that says what its scale has been divided by. It is pickled with the scale.
_DIVISOR = "isoshard_divisor"
_CAUSE = "gradients are a mean over ranks, and in fp16 dividing the loss by the accumulation count is not exact"
_UNSCALED = Finding(_CAUSE, "Use a GradScaler, or bf16, or loop over isoshard.micro_batches.")
_SCALED_TWICE = Finding(
    f"{_CAUSE} if a GradScaler scales something else too", "Loop over isoshard.micro_batches.", allow="mean"
)


class Fp16:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._is_autocast = False  # In a forward since the last backward.
        self._scalings = 0  # Since the last backward.

    def before_forward(self, root: Unit, arguments: Any) -> None:
        device = root.placing.mesh.device_type
        if torch.is_grad_enabled() and torch.is_autocast_enabled(device):
            self._is_autocast |= torch.get_autocast_dtype(device) == torch.float16

    def after_forward(self, output: Any) -> None: ...

    def before_gradients_change(self) -> None: ...

    def before_backward(self, losses: list[Any]) -> None:
        clock, is_autocast, scalings = self._clock, self._is_autocast, self._scalings
        self._is_autocast, self._scalings = False, 0
        if clock.opener is None or not scaling.takes_the_mean(clock.opener):
            return
        is_scaled = clock.current is not None and clock.current.is_scaled
        if is_scaled and scalings <= 1:
            return
        # Looking at the graph takes time, so later steps do it only if they begin with weights in fp16.
        looks = not clock.steps_seen or (not clock.has_gradients and _computes_in_fp16(clock.opener))
        if is_autocast or (looks and has_fp16_gradients(losses)):
            clock.findings.add(_SCALED_TWICE if is_scaled else _UNSCALED)

    def scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled() and (unit := self._clock.opener) is not None:
            # Only a power of two divides the scale exactly. Other counts have a finding of their own.
            is_divided = scaling.takes_the_mean(unit) and unit.engine.ranks.bit_count() == 1
            wanted = unit.engine.ranks if is_divided else 1
            if wanted != getattr(scaler, _DIVISOR, 1) and not self._clock.has_gradients:  # A step keeps one scale.
                multiply_loss_scale(scaler, getattr(scaler, _DIVISOR, 1) / wanted)
                setattr(scaler, _DIVISOR, wanted)
            if wanted == getattr(scaler, _DIVISOR, 1) and (current := self._clock.current) is not None:
                self._scalings, current.is_scaled = self._scalings + 1, True
        return scale(scaler, outputs)


def _computes_in_fp16(root: Unit) -> bool:
    return any(
        unit.policy.param_dtype == torch.float16 or any(entry.stored.dtype == torch.float16 for entry in unit.entries)
        for unit in root.model.units
    )


def watch(clock: Clock) -> Fp16:
    listeners.of_models.append(fp16 := Fp16(clock))
    around(GradScaler, "scale")(fp16.scale)

    # A checkpoint has one rank's scale, so that any number of ranks can go on from it.
    @around(GradScaler, "state_dict")
    def _(state_dict: Callable[..., dict[str, Any]], scaler: GradScaler) -> dict[str, Any]:
        state = state_dict(scaler)
        return state and state | {"scale": state["scale"] * getattr(scaler, _DIVISOR, 1)}

    @around(GradScaler, "load_state_dict")
    def _(load: Callable[..., None], scaler: GradScaler, state_dict: dict[str, Any]) -> None:
        load(scaler, state_dict)
        setattr(scaler, _DIVISOR, 1)

    return fp16
