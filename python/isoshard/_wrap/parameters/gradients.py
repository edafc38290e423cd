"""A stored parameter's `.grad`, as the plain tensor that the engine reads and writes."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._torch.internals import completed, distribute_like, is_placed_like, local_of
from .shards import Cut, placed_like
from .subclasses import as_plain


def placed_gradient(parameter: Tensor) -> Tensor | None:
    """`.grad`, which is first cut like its parameter. A penalty on a shard, for one, leaves it placed otherwise."""
    gradient = parameter.grad
    if gradient is not None and isinstance(parameter, DTensor) and not is_placed_like(gradient, parameter):
        parameter.grad = gradient = placed_like(gradient, parameter)
    return gradient


def plain_term(gradient: Any, cut: Cut, shape: torch.Size) -> Tensor:
    """A gathered copy's gradient, as the plain tensor that this rank adds to the sum. `shape` is the parameter's."""
    with torch.set_grad_enabled(gradient.requires_grad):
        gradient = completed(gradient)
        if cut.annotations is not None and cut.is_gradient_wrapped:
            layout: Any = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
            placements = cut.annotations.gradient_placements
            gradient = DTensor.from_local(as_plain(gradient).contiguous(), cut.parallel_mesh, placements, **layout)
        if isinstance(gradient, DTensor) and cut.whole_mesh is not None:
            gradient = cut.whole_mesh.own_term(gradient, cut.parallel_placements)
        elif isinstance(gradient, DTensor) and cut.parallel_mesh is not None:
            # Sequence parallelism leaves a partial sum on each tensor-parallel rank.
            summed = gradient.redistribute(placements=cut.parallel_placements)
            gradient = summed.to_local() if summed.requires_grad else completed(local_of(summed))
        return gradient if isinstance(gradient, DTensor) else as_plain(gradient)


def local_gradient(parameter: Tensor) -> Tensor | None:
    gradient = placed_gradient(parameter)
    if gradient is None:
        return None
    if gradient.layout != torch.strided:
        parameter.grad = gradient = gradient.to_dense()
    if gradient.requires_grad and isinstance(gradient, DTensor):
        with torch.enable_grad():
            return gradient.to_local()
    return completed(local_of(gradient))


def set_local_gradient(parameter: Tensor, local: Tensor) -> None:
    """`local` is new, or is what `local_gradient` gave."""
    if not local.requires_grad:
        if parameter.grad is None:
            parameter.grad = distribute_like(local, parameter)
    elif isinstance(parameter, DTensor):
        with torch.enable_grad():
            parameter.grad = _Distribute.apply(local, parameter.detach())
    else:
        parameter.grad = local


class _Distribute(torch.autograd.Function):
    """Unlike `DTensor.from_local`, it leaves an offloaded shard on the CPU."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shard: DTensor) -> Tensor:
        ctx.shard = shard
        return distribute_like(local.detach(), shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if gradient.requires_grad:
            return gradient.redistribute(placements=ctx.shard.placements).to_local(), None  # type: ignore[attr-defined]
        return local_of(placed_like(gradient, ctx.shard)), None
