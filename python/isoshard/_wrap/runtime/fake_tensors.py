"""Runs a unit under `FakeTensorMode`. Such tensors have no bytes for the engine to move, so only shapes pass."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._torch.internals import distribute_like, local_of
from ..parameters.entries import Entry


def gathered_copy(entry: Entry, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its gradient gives the stored parameter one."""
    if not isinstance(entry.stored, DTensor):
        return entry.stored.to(dtype)
    return _Gather.apply(entry.stored, entry, dtype, device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: DTensor, entry: Entry, dtype: torch.dtype, device: torch.device) -> Tensor:
        ctx.shard = shard
        part = local_of(shard).new_empty(entry.part_shape, dtype=dtype, device=device)
        return entry.cut.for_forward(part, shard.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return distribute_like(torch.empty_like(local_of(ctx.shard)), ctx.shard), None, None, None
