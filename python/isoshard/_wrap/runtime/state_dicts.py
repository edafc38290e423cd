"""Makes `state_dict` and `load_state_dict` work on stored parameters, whatever a module is showing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import is_wrapper, parameter_slots
from ..parameters.stand_ins import stored_for
from ..parameters.store import ModuleStore, store_of


class Hook:
    """A copy of it does nothing, since the copy of its module is in no unit."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


def watch(module: nn.Module, core: _C.Unit, stores: set[ModuleStore]) -> None:
    module.register_state_dict_pre_hook(Hook(lambda *_: core.release()))
    module.register_state_dict_post_hook(Hook(partial(_after_saving, stores)))
    module.register_load_state_dict_pre_hook(Hook(partial(_before_loading, core, stores)))


def _after_saving(stores: set[ModuleStore], module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A unit that is running stays gathered, as when a hook or a signal's handler saves."""
    for name, shown in parameter_slots(module).items():
        if shown is None or prefix + name not in state or (store := store_of(stored := stored_for(shown))) is None:
            continue
        if store in stores and store.entry_of(stored).gathered is shown:
            state[prefix + name] = stored if state[prefix + name] is shown else stored.detach()


def _before_loading(
    core: _C.Unit, stores: set[ModuleStore], module: nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    core.release()
    for name, parameter in parameter_slots(module).items():
        value = state.get(prefix + name)
        if not isinstance(value, Tensor) or is_wrapper(value) or not isinstance(parameter, DTensor):
            continue
        for store in stores if value.shape == parameter.shape else ():
            if cut := store.cuts.get((id(parameter_slots(module)), name)):
                state[prefix + name] = cut.shard(value)
