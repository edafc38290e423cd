"""Makes `state_dict` and `load_state_dict` work on stored parameters, whatever a module is showing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..._torch.internals import is_wrapper, parameter_slots
from ..parameters.stand_ins import stored_for
from .groups import Group


class Hook:
    """A copy of it does nothing, since the copy of its module is in no unit."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


def watch(module: nn.Module, group: Group) -> None:
    module.register_state_dict_pre_hook(Hook(lambda *_: group.core.release()))
    module.register_state_dict_post_hook(Hook(partial(_after_saving, group)))
    module.register_load_state_dict_pre_hook(Hook(partial(_before_loading, group)))


def _after_saving(group: Group, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A unit that is running stays gathered, as when a hook or a signal's handler saves."""
    for name, shown in parameter_slots(module).items():
        if shown is None or prefix + name not in state or id(stored := stored_for(shown)) not in group.store.places:
            continue
        if group.store.entry_of(stored).gathered is shown:
            state[prefix + name] = stored if state[prefix + name] is shown else stored.detach()


def _before_loading(group: Group, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    group.core.release()
    for name, parameter in parameter_slots(module).items():
        value = state.get(prefix + name)
        if not isinstance(value, Tensor) or is_wrapper(value) or not isinstance(parameter, DTensor):
            continue
        if value.shape == parameter.shape and (cut := group.store.cuts.get((id(parameter_slots(module)), name))):
            state[prefix + name] = cut.shard(value)
