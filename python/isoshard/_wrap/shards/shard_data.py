"""Makes a shard follow what plain PyTorch lets users do to a parameter behind autograd's back.

A DTensor keeps its values in a Python attribute. `shard.data = ...` leaves that as it was, so the write is lost, and
neither `shard.data.mul_(...)` nor a `foreach` operator moves a counter that the engine could read.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import give_hooks, is_placed_like, local_of, parameter_slots, rebind, take_hooks
from ..._torch.patching import replace
from ..parameters.shards import placed_like
from ..parameters.stand_ins import is_shard, resolved, stored_for
from ..runtime import advice
from ..runtime.model import unit_holding
from . import copy_data, wholes
from .copy_data import plain_data


@functools.cache
def watch() -> None:
    advice.watch()
    replace(DTensor, "data", property(_get_data, _set_data))
    copy_data.watch()
    wholes.read_whole_numbers()
    swap_tensors = torch.utils.swap_tensors

    @functools.wraps(swap_tensors)
    def swap_shard(t1: Tensor, t2: Tensor) -> None:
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

    apply = nn.Module._apply

    @functools.wraps(apply)
    def apply_to_shards(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A layer of a unit that stayed gathered would convert only its copies."""
        for parameter in module.parameters(recurse=False):
            if (stored := stored_for(parameter)) is not parameter and (unit := unit_holding(stored)) is not None:
                unit.core.release()
                break
        slots = parameter_slots(module)
        slots.update({name: resolved(held) for name, held in slots.items() if held is not None})
        return apply(module, *args, **kwargs)

    replace(torch.utils, "swap_tensors", swap_shard)
    replace(nn.Module, "_apply", apply_to_shards)


def _get_data(tensor: DTensor) -> Tensor:
    alias: Tensor = plain_data.__get__(tensor)
    if unit_holding(stored_for(tensor)) is not None:
        _C.share_version(alias, local_of(tensor))
    return copy_data.note_alias(tensor, alias)


def _set_data(tensor: DTensor, value: Tensor) -> None:
    stored = stored_for(tensor)
    unit = unit_holding(stored)
    if not isinstance(value, Tensor) or (unit is None and isinstance(tensor, nn.Parameter) and not is_shard(tensor)):
        plain_data.__set__(tensor, value)  # Stock FSDP2 keeps an alias of its shards, and must not lose it.
        return
    value = resolved(value)
    if unit is not None and value.shape != tensor.shape:
        raise RuntimeError(
            f"isoshard: a sharded parameter of shape {list(tensor.shape)} was given .data of shape "
            f"{list(value.shape)}. Give it a whole tensor or a DTensor of its shape, or assign a new nn.Parameter."
        )
    if copy_data.assign_to_stored(tensor, value):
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
    copy_data.keep_backups(tensor, value)
    plain_data.__set__(tensor, value)
    if isinstance(value, DTensor):
        rebind(tensor, value)
