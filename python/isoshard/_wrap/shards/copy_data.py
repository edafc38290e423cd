"""Makes `backup = p.data; p.data = other; ...; p.data = backup` work while `p` may be a gathered copy.

A plain tensor that is given a DTensor's `.data` has no memory behind it. And a backup of a copy lies in the memory
that the next gather fills.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..._torch.internals import completed, frames, in_backward, is_wrapper, local_of, never_compiled
from ..._torch.patching import replace
from ..parameters.copies import Copy
from ..parameters.stand_ins import mark, resolved, stored_for
from ..parameters.store import store_of
from ..runtime.model import unit_holding
from ..runtime.unit import Unit
from .wholes import whole_of

plain_data = vars(Tensor.__base__)["data"]


@functools.cache
def watch() -> None:
    replace(nn.Parameter, "data", property(_get_data, _set_data))
    replace(nn.Parameter, "detach", _detach)
    replace(nn.Parameter, "set_", _set)


@never_compiled
def note_alias(tensor: Tensor, alias: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return alias
    if (stored := stored_for(tensor)) is not tensor and (copy := _copy_of(stored)) and copy.tensor is tensor:
        copy.aliases[id(alias)], copy.was_read = alias, True
    return alias


def keep_backups(stored: Tensor, value: Tensor) -> None:
    """Call it before `stored` gets new `.data`. What was taken of its copy then stands for the old shard."""
    if (copy := _copy_of(stored)) and copy.aliases and not _is_view_of(value, stored) and not _in_pass():
        for alias in list(copy.aliases.values()):
            mark(alias, stored.data)
        copy.aliases.clear()


def assign_to_stored(tensor: Tensor, value: Tensor) -> bool:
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
def _get_data(tensor: Tensor) -> Tensor:
    return note_alias(tensor, plain_data.__get__(tensor))


@never_compiled
def _detach(tensor: Tensor) -> Tensor:
    return note_alias(tensor, Tensor.detach(tensor))


@never_compiled
def _set_data(tensor: Tensor, value: Any) -> None:
    if isinstance(value, Tensor) and _is_plain_copy(tensor):
        value = completed(resolved(value))
        if is_wrapper(local_of(value)):
            raise TypeError(
                f"isoshard: a gathered parameter cannot take a {type(local_of(value)).__name__} as its .data. Call "
                "reshard(), and assign a new nn.Parameter."
            )
        if assign_to_stored(tensor, value):
            return
        value = whole_of(value)
    plain_data.__set__(tensor, value)


@never_compiled
def _set(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    source, *layout = [*args, *kwargs.values()] or [None]
    if isinstance(source, Tensor) and _is_plain_copy(tensor):
        if is_wrapper(resolved(source)):
            raise TypeError(
                f"isoshard: set_ cannot point a gathered parameter at a {type(resolved(source)).__name__}. Assign to "
                "its .data instead."
            )
        if not layout and assign_to_stored(tensor, source):
            return tensor
    return Tensor.set_(tensor, *args, **kwargs)
