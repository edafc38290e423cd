"""Adapters for other projects' trainers. Each takes effect when its library is imported, and imports none itself."""

import functools
import sys

from ..._torch.internals import frames
from ..._torch.patching import when_imported
from ..clock import Clock
from . import accelerate, lightning, torchtitan, transformers

# By the module that has each one's class `Trainer`.
_ADAPTERS = {
    "transformers.trainer": transformers,
    "lightning.pytorch": lightning,
    "pytorch_lightning": lightning,
    "torchtitan.trainer": torchtitan,
}


@functools.cache
def allow_fsdp_anywhere() -> None:
    when_imported("accelerate.state", accelerate.allow_fsdp_anywhere)


def adapt_to_reproducible_mode(clock: Clock) -> None:
    when_imported("accelerate.accelerator", functools.partial(accelerate.adapt, clock))
    for name, adapter in _ADAPTERS.items():
        when_imported(name, functools.partial(adapter.adapt, clock))


def require_adapted() -> None:
    """Call it in an optimizer's step. If a trainer is taking that step, it must have gone through its adapter."""
    owners = [frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name in ("train", "fit")]
    for name, adapter in _ADAPTERS.items():
        kind = getattr(sys.modules.get(name), "Trainer", ())
        if trainers := [owner for owner in owners if issubclass(type(owner), kind)]:
            adapter.require_adapted(trainers[0], kind)
