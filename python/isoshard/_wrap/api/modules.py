"""The methods that wrapping gives a module."""

import copy
import copyreg
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.join import JoinHook
from torch.distributed.fsdp import register_fsdp_forward_method as register_stock_forward_method
from torch.nn.utils import parametrize

from ... import _C
from ..._torch.internals import follow_new_class, is_exporting, not_traced
from ..runtime import clearing, fsdp2_state
from ..runtime.handles import GatherHandle, ReductionHandle, finish_reductions
from ..runtime.joining import Joining
from ..runtime.model import Model, named_units
from ..runtime.unit import UNIT_ATTRIBUTE, Unit, unit_of
from .plain_twins import plain_twin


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
        if is_exporting():
            _require_plain(self._isoshard_unit)
            return forward(*args, **kwargs)
        return self._isoshard_unit.run(cast(nn.Module, self), forward, args, kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        self._isoshard_unit.__reduce_ex__(protocol)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        unit = self._isoshard_unit
        unit.core.release()
        if unit.model.root is unit:
            unit.model.settle_ties()  # `to_empty` would undo them.
        result = self._isoshard_plain_class._apply(cast(nn.Module, self), *args, **kwargs)
        unit.notice_replacements()
        for group in unit.groups:
            group.store.pin_shards()
        return result

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides each backward's sum over ranks by `factor`, for this unit. 1 gives the exact sum."""
        self._isoshard_unit.configure(divide_factor=float(factor))

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """Off, gradients add up on each rank until a backward with it on. A shard's `.grad` does not show them."""
        for unit in self._units(recurse):
            unit.configure(sync_gradients=bool(requires_gradient_sync), sync_replicas=True)
            clearing.note_synchronisation(unit)

    def _units(self, recurse: bool) -> list[Unit]:
        return list(named_units(cast(nn.Module, self))) if recurse else [self._isoshard_unit]


class ReplicatedModule(WrappedModule):
    """A module that `replicate` has wrapped."""

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """The copy is replicated too. Making it needs no other rank."""
        unit = self._isoshard_unit
        is_first_member = not any(id(member) in memo for member in unit.modules)
        unit.core.release()
        # A parametrization's class lies on top of the wrapped one, and is kept.
        is_parametrized = parametrize.is_parametrized(cast(nn.Module, self))
        twin: Any = object.__new__(type(self) if is_parametrized else self._isoshard_plain_class)
        memo[id(self)] = twin
        state = {key: value for key, value in vars(self).items() if key not in (UNIT_ATTRIBUTE, "_compiled_call_impl")}
        twin.__setstate__(copy.deepcopy(state, memo))
        if not is_parametrized:
            give_methods(twin, True)
        if is_first_member:
            _wrap_like(unit, copy.deepcopy(unit.modules, memo), copy.deepcopy(unit.ignored_parameters, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        """It is pickled as the plain module, which loads in one process and without isoshard."""
        twin = self.__prepare_scriptable__()
        return copyreg._reconstructor, (type(twin), object, None), twin.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self) -> NoReturn:
        raise TypeError("isoshard: a shallow copy of a replicated module would not exchange gradients. Use deepcopy.")

    def __prepare_scriptable__(self) -> nn.Module:
        for unit in self._units(recurse=True):
            unit.core.release()
        return plain_twin(cast(nn.Module, self))

    def register_comm_hook(self, state: object, hook: object) -> NoReturn:
        raise NotImplementedError(
            "isoshard: the order of the sum is fixed, so no hook can replace the reduction. Remove register_comm_hook. "
            "To send fewer bytes, compute in bf16 with an mp_policy, or declare a reduction tree."
        )

    # These make it a `Joinable`.

    def join_hook(self, *, divide_by_initial_world_size: bool = True, **_: object) -> JoinHook:
        model = cast(Model, self._isoshard_unit.model)
        if model.root is not self._isoshard_unit:
            raise ValueError(f"isoshard: '{self._isoshard_unit.label}' is inside another unit. Give Join the root.")
        return Joining(self, model, divide_by_initial_world_size)

    @property
    def join_device(self) -> torch.device:
        return self._isoshard_unit.device

    @property
    def join_process_group(self) -> Any:
        return self._isoshard_unit.groups[0].process_group or self._isoshard_unit.placing.mesh.get_group(0)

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
        """Gathers this unit. With `async_op` it only starts to, and the handle or the unit's forward waits."""
        if async_op:
            return GatherHandle(self._isoshard_unit)
        for unit in self._isoshard_unit.with_lenders():
            unit.gather()
        return None

    def reshard(self) -> None:
        for unit in self._isoshard_unit.with_lenders():
            unit.release()

    def _get_fsdp_state(self) -> Any:
        return fsdp2_state.state_of(cast(nn.Module, self))

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        """The current stream, since isoshard's own is not lent out."""
        _note_no_tuning()
        return torch.get_device_module(self._isoshard_unit.device).current_stream()

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"isoshard: reshard_after_forward is {reshard_after_forward!r}. Use True or False.")
        for unit in self._units(recurse):
            unit.reshards_if_nested = False
            unit.configure(reshard_after_forward=reshard_after_forward, shards_after_forward=0)

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        for unit in self._units(recurse):
            unit.configure(reshard_after_backward=bool(reshard_after_backward))

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        self.set_gradient_divide_factor(factor)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Off, each HSDP replica adds up its own gradients, unseen in `.grad`, until a backward with it on."""
        for unit in self._units(recurse):
            for group in unit.groups:
                group.configure(sync_replicas=bool(requires_all_reduce) or group.store.placing.replicas == 1)
            unit.warn_if_accumulating_locally()
            clearing.note_synchronisation(unit)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        self._isoshard_unit.configure(gather_in_backward=bool(unshard_in_backward))

    def set_modules_to_forward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        self._isoshard_unit.core.set_forward_prefetch(_cores_of(modules))

    def set_modules_to_backward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        self._isoshard_unit.core.set_backward_prefetch(_cores_of(modules))

    def finalize_backward(self, *, async_op: bool = False) -> Any:
        """Exchanges what has added up while synchronisation was off. With `async_op` it only starts to."""
        handle = ReductionHandle(self._isoshard_unit)
        return handle if async_op else handle.wait()

    def reset_iter_state(self) -> None:
        """Reshards, and drops the gradients that wait for synchronisation."""
        finish_reductions()
        for unit in self._units(recurse=True):
            unit.core.release()
            unit.core.discard_kept_gradients()

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        """Every gather fills the same memory, as a CUDA graph needs. That memory is then never free."""
        for unit in self._units(recurse):
            unit.configure(keep_gathered_memory=bool(keep))

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Changes nothing: no collective here ever scales."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Changes nothing: every backward finishes its own exchanges."""

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Changes nothing: every backward finishes its own exchanges, and `finalize_backward` may always follow."""

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        """Changes nothing: ranks may always use different parameters."""

    def set_post_optim_event(self, event: object) -> None:
        """Changes nothing: a gather already waits for all that precedes it on the current stream."""

    def set_unshard_in_current_stream(self, unshard_in_current_stream: bool, *, recurse: bool = True) -> None:
        """Changes nothing: gathered copies always belong to the current stream."""


def _require_plain(unit: Unit) -> None:
    """A replicated module's own forward gives the same result without its unit, unless that casts."""
    if not unit.placing.is_replicated or unit.cast_parameters() or unit.policy.output_dtype:
        raise RuntimeError(
            f"isoshard: '{unit.label}' is sharded or has an mp_policy, so it cannot be exported or traced. Load its "
            "full state_dict into a model that is not wrapped, and export that."
        )
    unit.core.release()


def _cores_of(modules: list[fsdp.FSDPModule]) -> list[_C.Unit]:
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(
                f"isoshard: a {type(module).__name__} is not a unit. Call isoshard.fully_shard on it first."
            )
    return [cast(FSDPModule, module)._isoshard_unit.core for module in modules]


def share_comm_ctx(modules: list[fsdp.FSDPModule]) -> None:
    """Changes nothing: units on the same ranks already share one engine."""
    _cores_of(modules)


_REPLACING_THE_SUM = (
    *("set_custom_reduce_scatter", "set_custom_all_reduce"),
    *("set_all_reduce_hook", "set_reduce_scatter_input_fn"),
)
_TUNING = (
    *("set_reduce_scatter_max_input_buffers", "set_separate_reduce_scatter_group", "set_symm_mem_for_comm"),
    *("set_allocate_memory_from_process_group_for_comm", "_set_unshard_async_op"),
)


@functools.cache
def _note_no_tuning() -> None:
    warnings.warn(
        "isoshard: options that tune FSDP2's buffers, streams or groups have no effect here, and change no result.",
        stacklevel=3,
    )


def _accepting(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method, assigned=("__name__", "__qualname__"))
    def accept(*args: object, **kwargs: object) -> None:
        inspect.signature(method).bind(*args, **kwargs)
        _note_no_tuning()

    return accept


def _refusal(name: str) -> Callable[..., NoReturn]:
    reason = "it is newer than this isoshard"
    if name in _REPLACING_THE_SUM:
        reason = "the order of the sum is fixed, so no reduction can be replaced or followed by a hook"
    elif name == "set_custom_all_gather":
        reason = "the engine gathers from C++, into buffers with a layout of its own, and would never call yours"

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"isoshard: FSDPModule.{name} is not supported: {reason}. Remove the call.")

    return refuse


# Torch's own methods would look for state that is not there.
for _name, _method in vars(fsdp.FSDPModule).items():
    if _name in _TUNING:
        setattr(FSDPModule, _name, _accepting(_method))
    elif not _name.startswith("_") and getattr(FSDPModule, _name) is _method:
        setattr(FSDPModule, _name, _refusal(_name))


def give_methods(module: nn.Module, is_replicated: bool) -> None:
    plain_class: type = parametrize.type_before_parametrizations(module)
    wrapped = _wrapped_class(plain_class, is_replicated)
    if parametrize.is_parametrized(module):
        # Removing a parametrization expects its own class to be the module's, and goes back to that class's base.
        wrapped = type(type(module).__name__, (wrapped,), dict(vars(type(module))))
    module.__class__ = wrapped
    follow_new_class(module)


@functools.cache
def _wrapped_class(plain_class: type, is_replicated: bool) -> type:
    """It has the plain class's names, since libraries look a model up by them, and write them into its files."""
    members = {name: getattr(plain_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    base = ReplicatedModule if is_replicated else FSDPModule
    return type(plain_class.__name__, (base, plain_class), members | {"_isoshard_plain_class": plain_class})


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes another method, such as `generate`, gather the unit as `forward` does. Unwrapped modules are left alone."""
    unit = unit_of(module)
    if unit is None:
        register_stock_forward_method(module, method_name)
        return
    if not hasattr(module, method_name):
        raise ValueError(f"isoshard: {type(module).__name__} has no method '{method_name}'.")
    method = getattr(module, method_name)
    # Unlike a closure, a partial follows its module into a copy.
    setattr(module, method_name, functools.update_wrapper(functools.partial(_run_gathered, module, method), method))


def _run_gathered(module: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return module._isoshard_unit.run(module, method, args, kwargs)


def _wrap_like(unit: Unit, modules: list[nn.Module], ignored: list[nn.Parameter]) -> None:
    twin = Unit(modules, unit.placing, unit.policy, ignored)
    cores = [each.core for each in Model(twin).units]
    twin.broadcasts_buffers = unit.broadcasts_buffers
    for group in twin.groups:
        group.store.has_new_values = any(own.store.has_new_values for own in unit.groups)
    behaviour = unit.core.behaviour()
    twin.configure(divide_factor=behaviour.divide_factor, widen_lookups=behaviour.widen_lookups)
    declare = _C.Step.make_reproducible if unit.core.is_reproducible else _C.Unit.set_reduction_tree
    declare(cores, unit.core.reduction_tree())
