"""Tensors that lie in a parameter's place for one call, as `torch.func.functional_call` puts them.

They are not the unit's. The forward computes with them, gathered and cast as the parameter would be, and their
gradients are autograd's business.
"""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from ..._torch.internals import in_functional_call
from .entries import Entry
from .stand_ins import resolved


def is_visitor(held: Tensor | None, entry: Entry) -> bool:
    """`held` lies in one of the entry's slots. Assigning to a module takes a `Parameter`, which is meant to stay."""
    if held is None or held is entry.stored or held is entry.gathered:
        return False
    return not isinstance(held, nn.Parameter) or in_functional_call()


def for_forward(visitor: Tensor, entry: Entry, dtype: torch.dtype, divisor: float) -> Tensor:
    visitor = resolved(visitor)
    if isinstance(visitor, DTensor):
        if entry.cut.parallel_mesh is not None or entry.assembly is not None:
            raise NotImplementedError(
                f"isoshard: another shard cannot take the place of '{entry.names[0]}', which is tensor-parallel or "
                "quantized. Copy the values into the parameter."
            )
        mesh = visitor.device_mesh
        whole = visitor.to_local() if mesh.size() == 1 else visitor.full_tensor(grad_placements=[Partial()] * mesh.ndim)
        visitor = whole.view_as(whole)
        if visitor.requires_grad:
            visitor.register_hook(lambda gradient: gradient / divisor)
    return visitor.to(dtype) if visitor.is_floating_point() and dtype != entry.stored.dtype else visitor
