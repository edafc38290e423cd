"""Makes a shard and its gathered copy follow what plain PyTorch lets users do to a parameter behind autograd's back.

A DTensor keeps its values in a Python attribute. `shard.data = ...` leaves that as it was, so the write is lost, and
neither `shard.data.mul_(...)` nor a `foreach` operator moves a counter that the engine could read.

`backup = p.data; p.data = other; ...; p.data = backup` must also work while `p` is a gathered copy. A plain tensor that
is given a DTensor's `.data` has no memory behind it. And a backup of a copy lies in memory that the next gather fills.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import (
    completed,
    frames,
    give_hooks,
    handle,
    in_backward,
    is_placed_like,
    is_wrapper,
    local_of,
    never_compiled,
    parameter_slots,
    rebind,
    scalar_reader,
    take_hooks,
)
from ..._torch.patching import around, replace
from ..parameters.copies import Copy
from ..parameters.shards import placed_like
from ..parameters.stand_ins import is_shard, mark, resolved, stored_for
from ..parameters.store import store_of
from ..runtime import advice
from ..runtime.model import unit_holding
from ..runtime.unit import Unit
from .wholes import read_whole_number, whole_of

_plain_data = vars(Tensor.__base__)["data"]


@functools.cache
def watch() -> None:
    advice.watch()
    replace(DTensor, "data", property(_get_shard_data, _set_shard_data))
    replace(nn.Parameter, "data", property(_get_copy_data, _set_copy_data))
    replace(nn.Parameter, "detach", _detach)
    replace(nn.Parameter, "set_", _set)
    handle(scalar_reader(), read_whole_number)

    @around(torch.utils, "swap_tensors")
    def _(swap_tensors: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
        """`Module.to` converts a DTensor by this, which refuses one that autograd holds, and drops its settings."""
        if (unit := unit_holding(t1)) is None:
            return swap_tensors(t1, t2)
        unit.core.let_go_of_shards()
        if _C.has_accumulator_hooks(t1):
            raise RuntimeError(
                "isoshard: converting a sharded parameter would lose the hooks on its autograd node. Call Module.to "
                "and to_empty before you register them."
            )
        attributes = vars(t1)
        hooks, keeps_grad_dtype, grad_dtype = take_hooks(t1), _C.has_own_grad_dtype(t1), t1.grad_dtype
        try:
            swap_tensors(t1, t2)
        finally:
            give_hooks(t1, hooks)
        attributes.update(vars(t1))
        t1.__dict__, t2.__dict__ = attributes, vars(t1)
        if keeps_grad_dtype:
            t1.grad_dtype = grad_dtype

    @around(nn.Module, "_apply")
    def _(apply: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A layer of a unit that stayed gathered would convert only its copies."""
        for parameter in module.parameters(recurse=False):
            if (stored := stored_for(parameter)) is not parameter and (unit := unit_holding(stored)) is not None:
                unit.core.release()
                break
        slots = parameter_slots(module)
        slots.update({name: resolved(held) for name, held in slots.items() if held is not None})
        return apply(module, *args, **kwargs)


def _get_shard_data(tensor: DTensor) -> Tensor:
    alias: Tensor = _plain_data.__get__(tensor)
    if unit_holding(stored_for(tensor)) is not None:
        _C.share_version(alias, local_of(tensor))
    return _note_alias(tensor, alias)


def _set_shard_data(tensor: DTensor, value: Tensor) -> None:
    stored = stored_for(tensor)
    unit = unit_holding(stored)
    if not isinstance(value, Tensor) or (unit is None and isinstance(tensor, nn.Parameter) and not is_shard(tensor)):
        _plain_data.__set__(tensor, value)  # Stock FSDP2 keeps an alias of its shards, and must not lose it.
        return
    value = resolved(value)
    if unit is not None and value.shape != tensor.shape:
        raise RuntimeError(
            f"isoshard: a sharded parameter of shape {list(tensor.shape)} was given .data of shape "
            f"{list(value.shape)}. Give it a whole tensor or a DTensor of its shape, or assign a new nn.Parameter."
        )
    if _assign_to_stored(tensor, value):
        return
    changes_dtype = stored is tensor and not isinstance(value, DTensor) and value.dtype != tensor.dtype
    if unit is not None and changes_dtype and unit.cast_parameters().get(stored) == value.dtype:
        raise RuntimeError(
            f"isoshard: a {tensor.dtype} shard of '{unit.label}' was given a whole {value.dtype} tensor as its .data. "
            f"If that is a backup of the cast copy, the {tensor.dtype} values would be lost. Call reshard() before "
            "you take a backup, or convert the tensor first."
        )
    if value.shape == tensor.shape and not is_placed_like(value, tensor):
        value = placed_like(value, tensor)
    if stored is not tensor:  # A gathered copy, under tensor parallelism.
        tensor.data.copy_(value)
        return
    value = value.detach()
    _keep_backups(tensor, value)
    _plain_data.__set__(tensor, value)
    if isinstance(value, DTensor):
        rebind(tensor, value)


@never_compiled
def _note_alias(tensor: Tensor, alias: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return alias
    if (stored := stored_for(tensor)) is not tensor and (copy := _copy_of(stored)) and copy.tensor is tensor:
        copy.aliases[id(alias)], copy.was_read = alias, True
    return alias


def _keep_backups(stored: Tensor, value: Tensor) -> None:
    """Call it before `stored` gets new `.data`. What was taken of its copy then stands for the old shard."""
    if (copy := _copy_of(stored)) and copy.aliases and not _is_view_of(value, stored) and not _in_pass():
        for alias in list(copy.aliases.values()):
            mark(alias, stored.data)
        copy.aliases.clear()


def _assign_to_stored(tensor: Tensor, value: Tensor) -> bool:
    """Does so, and says so, if `tensor` is a gathered copy that cannot take `value` itself."""
    stored = stored_for(tensor)
    copy, unit = _copy_of(stored), unit_holding(stored)
    if copy is None or unit is None or copy.tensor is not tensor or not isinstance(stored, DTensor):
        return False
    is_shard = isinstance(value, DTensor) and value.device_mesh != getattr(tensor, "device_mesh", None)
    if not (is_shard or copy.aliases) or _is_view_of(value, tensor) or _in_pass():
        return False
    # A clone of a cast copy would later bring back rounded values.
    if tensor.dtype != stored.dtype and (value.dtype != stored.dtype or (copy.was_read and not copy.aliases)):
        raise RuntimeError(
            f"isoshard: a parameter of '{unit.label}' was given new .data while it was gathered and cast to "
            f"{tensor.dtype}, so its {stored.dtype} values would be lost. Call reshard() on that module before you "
            "take or assign .data."
        )
    value = value if is_shard else value.detach().clone()  # It may view another copy.
    unit.release()
    stored.data = value
    return True


def _copy_of(stored: Tensor) -> Copy | None:
    store = store_of(stored)
    return None if store is None else store.entry_of(stored).copy


def _in_pass() -> bool:
    return in_backward() or any(frame.f_code is Unit.run.__code__ for frame in frames())


def _is_view_of(value: Tensor, tensor: Tensor) -> bool:
    return local_of(value).untyped_storage() is local_of(tensor).untyped_storage()


def _is_plain_copy(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return stored_for(tensor) is not tensor and resolved(tensor) is tensor and not is_wrapper(tensor)


@never_compiled
def _get_copy_data(tensor: Tensor) -> Tensor:
    return _note_alias(tensor, _plain_data.__get__(tensor))


@never_compiled
def _detach(tensor: Tensor) -> Tensor:
    return _note_alias(tensor, Tensor.detach(tensor))


@never_compiled
def _set_copy_data(tensor: Tensor, value: Any) -> None:
    if isinstance(value, Tensor) and _is_plain_copy(tensor):
        value = completed(resolved(value))
        if is_wrapper(local_of(value)):
            raise TypeError(
                f"isoshard: a gathered parameter cannot take a {type(local_of(value)).__name__} as its .data. Call "
                "reshard(), and assign a new nn.Parameter."
            )
        if _assign_to_stored(tensor, value):
            return
        value = whole_of(value)
    _plain_data.__set__(tensor, value)


@never_compiled
def _set(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    source, *layout = [*args, *kwargs.values()] or [None]
    if isinstance(source, Tensor) and _is_plain_copy(tensor):
        if is_wrapper(resolved(source)):
            raise TypeError(
                f"isoshard: set_ cannot point a gathered parameter at a {type(resolved(source)).__name__}. Assign to "
                "its .data instead."
            )
        if not layout and _assign_to_stored(tensor, source):
            return tensor
    return Tensor.set_(tensor, *args, **kwargs)
