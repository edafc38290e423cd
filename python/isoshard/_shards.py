"""Turns whole tensors into DTensors that hold one rank's rows."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from . import _C
from ._engines import device_of


def placement_for(tensor: Tensor) -> Placement:
    """A scalar has no rows to cut, so every rank keeps it."""
    return Shard(0) if tensor.ndim else Replicate()


def shard(whole: Tensor, mesh: DeviceMesh) -> DTensor:
    """Needs no communication: each rank cuts its rows from its own copy."""
    local = whole.detach()
    if whole.ndim:
        local = local.narrow(0, *_C.owned_rows(len(whole), mesh.get_coordinate()[0], mesh.size()))  # type: ignore[index]
    local = local.clone(memory_format=torch.contiguous_format)
    if not local.is_meta:
        local = local.to(device_of(mesh))
    strides = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [placement_for(whole)], shape=whole.shape, stride=strides)


def unusual_strides(whole: Tensor) -> list[int]:
    """The strides of a channels-last or transposed parameter, and nothing for one that lies row by row."""
    dense = torch.empty_like(whole, device="meta") if not whole.is_contiguous() else whole
    return [] if dense.is_contiguous() else list(dense.stride())
