"""The methods that wrapping gives a module."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

from torch import nn
from torch.distributed import fsdp

from ._model import named_units, unit_of
from ._torch_internals import not_traced
from ._unit import Unit


class WrappedModule:
    """What sharded and replicated modules have in common."""

    _isoshard_unit: Unit
    _isoshard_plain_class: type[nn.Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing a container makes a new one of the same class, and that one is not wrapped.
        return cls._isoshard_plain_class(*args, **kwargs)

    # Not forward hooks: those would be traced when the module is compiled, and would break its graph.
    @not_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._isoshard_plain_class.__call__.__get__(self)
        return self._isoshard_unit.run(cast(nn.Module, self), forward, args, kwargs)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._isoshard_unit.__reduce_ex__(protocol)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._isoshard_unit.core.release()
        result = self._isoshard_plain_class._apply(cast(nn.Module, self), *args, **kwargs)
        self._isoshard_unit.store.notice_replacements()
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also reaches the shards of units that are gathered at the moment."""
        self._isoshard_plain_class.zero_grad(cast(nn.Module, self), set_to_none)
        model = self._isoshard_unit.model
        units = model.units if model.root is self._isoshard_unit else self._units(recurse=True)
        if hidden := [parameter for unit in units for parameter in unit.store.hidden_parameters()]:
            nn.ParameterList(hidden).zero_grad(set_to_none)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides each backward's sum over ranks by `factor`, for this unit. 1 gives the exact sum."""
        self._isoshard_unit.configure(divide_factor=float(factor))

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """Off, gradients add up on each rank, unseen in `.grad`, until a backward with it on."""
        for unit in self._units(recurse):
            unit.configure(sync_gradients=bool(requires_gradient_sync))

    def _units(self, recurse: bool) -> list[Unit]:
        return list(named_units(cast(nn.Module, self))) if recurse else [self._isoshard_unit]


class ReplicatedModule(WrappedModule):
    """A module that `replicate` has wrapped."""

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backwards in this context do not communicate. The first one after it exchanges their sum."""
        before = {unit: unit.core.behaviour().sync_gradients for unit in self._units(recurse=True)}
        self.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            for unit, sync_gradients in before.items():
                unit.configure(sync_gradients=sync_gradients)


class FSDPModule(WrappedModule, fsdp.FSDPModule):
    """A module that `fully_shard` has wrapped. Its methods mean what torch's do, or refuse."""

    def unshard(self, async_op: bool = False) -> fsdp.UnshardHandle | None:
        """Gathers this unit. With `async_op` the handle is already complete."""
        self._isoshard_unit.gather()
        return fsdp.UnshardHandle() if async_op else None

    def reshard(self) -> None:
        self._isoshard_unit.core.release()

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"isoshard: reshard_after_forward is {reshard_after_forward!r}. Use True or False.")
        for unit in self._units(recurse):
            unit.reshards_if_nested = False
            unit.configure(reshard_after_forward=reshard_after_forward)

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.configure(reshard_after_backward=bool(reshard_after_backward))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Changes nothing: no collective here ever scales."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Changes nothing: every backward finishes its own exchanges."""


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"isoshard: FSDPModule.{name} is not supported. Remove the call.")

    return refuse


# Torch's own methods would look for state that is not there.
for _name, _method in vars(fsdp.FSDPModule).items():
    if not _name.startswith("_") and getattr(FSDPModule, _name) is _method:
        setattr(FSDPModule, _name, _refusal(_name))


@functools.cache
def wrapped_class(plain_class: type, is_replicated: bool) -> type:
    prefix, base = ("Replicated", ReplicatedModule) if is_replicated else ("FSDP", FSDPModule)
    return type(prefix + plain_class.__name__, (base, plain_class), {"_isoshard_plain_class": plain_class})


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes another method, such as `generate`, gather the unit as `forward` does. Unwrapped modules are left alone."""
    unit = unit_of(module)
    if unit is None:
        fsdp.register_fsdp_forward_method(module, method_name)
        return
    if not hasattr(module, method_name):
        raise ValueError(f"isoshard: {type(module).__name__} has no method '{method_name}'.")
    method = getattr(module, method_name)

    @functools.wraps(method)
    def run_gathered(*args: Any, **kwargs: Any) -> Any:
        return unit.run(module, method, args, kwargs)

    setattr(module, method_name, run_gathered)
