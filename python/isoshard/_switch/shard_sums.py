"""A script's own sums over shards: hand-written norms, products, and penalties on parameters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._torch.internals import handle, nodes_behind, without_handler
from .._torch.pytrees import map_tensors
from .._wrap.runtime.model import unit_holding
from .._wrap.shards.wholes import engine_of, replicated_on, whole_of

_aten = torch.ops.aten
_REDUCTIONS = (
    *(_aten.sum.default, _aten.sum.dim_IntList, _aten.mean.default, _aten.mean.dim),
    *(_aten.linalg_vector_norm.default, _aten.var.correction, _aten.std.correction),
)
_PRODUCTS = (_aten.dot.default, _aten.mm.default, _aten.mv.default, _aten.bmm.default, _aten.addmm.default)
_FROM_A_FORWARD = "isoshard::RouteGradient"

_has_summed_for_a_loss = False


def make_exact() -> None:
    """DTensor adds up each shard and then the ranks' sums. Here the tensor is gathered first."""
    for operator in _REDUCTIONS:
        handle(operator, _reduce)
    for operator in _PRODUCTS:
        handle(operator, _multiply)
    handle(_aten._foreach_norm.Scalar, _reduce_each)


def take_use() -> bool:
    """Whether a shard that needs a gradient has been summed since the last call."""
    global _has_summed_for_a_loss
    has_summed, _has_summed_for_a_loss = _has_summed_for_a_loss, False
    return has_summed


def _is_shard(tensor: object) -> bool:
    is_cut = isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements)
    return is_cut and engine_of(tensor) is not None


def _reduce(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    shard = args[0]
    if not _is_shard(shard) or not _crosses_shards(operator, args, kwargs):
        return without_handler(operator, args, kwargs)
    return _on_wholes(operator, shard, args, kwargs)


def _multiply(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Even a product that sums within rows may round by how many rows it has."""
    shard = next(filter(_is_shard, args), None)
    return without_handler(operator, args, kwargs) if shard is None else _on_wholes(operator, shard, args, kwargs)


def _on_wholes(operator: Any, shard: DTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    global _has_summed_for_a_loss
    _has_summed_for_a_loss |= shard.requires_grad
    # One rank would keep a transposed view's strides, and the order of a sum follows them.
    wholes = map_tensors(lambda tensor: whole_of(tensor).contiguous(), args)
    return replicated_on(shard.device_mesh, operator(*wholes, **kwargs))


def _crosses_shards(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    place = 2 if operator is _aten.linalg_vector_norm.default else 1
    dims = args[place] if len(args) > place else kwargs.get("dim")
    cut = {getattr(placement, "dim", None) for placement in args[0].placements}
    return not dims or any(dim % max(args[0].ndim, 1) in cut for dim in dims)


def _reduce_each(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any(map(_is_shard, args[0])):
        return without_handler(operator, args, kwargs)
    order, dtype = (*args[1:], None, None)[:2]
    order, dtype = kwargs.get("ord", 2 if order is None else order), kwargs.get("dtype", dtype)
    return [_aten.linalg_vector_norm.default(tensor, order, dtype=dtype) for tensor in args[0]]


def uses_of_shards(losses: Iterable[object]) -> tuple[bool, bool]:
    """Whether a backward from these reaches a shard directly, as a penalty does, and whether through a forward."""
    is_direct = is_through_forward = False
    for node in nodes_behind(losses, last=_FROM_A_FORWARD):
        is_through_forward |= node.name() == _FROM_A_FORWARD
        leaf = getattr(node, "variable", None)
        is_direct |= isinstance(leaf, DTensor) and unit_holding(leaf) is not None
    return is_direct, is_through_forward
