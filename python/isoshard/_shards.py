"""Turns whole tensors into DTensors that hold one rank's rows."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from . import _C
from ._engines import device_of
from ._torch_internals import make_dtensor


def placement_for(tensor: Tensor) -> Placement:
    """A scalar has no rows to cut, so every rank keeps it."""
    return Shard(0) if tensor.ndim else Replicate()


def rank_in(mesh: DeviceMesh) -> int:
    return (mesh.get_coordinate() or [0])[0]


def own_rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """Needs no communication: each rank cuts its rows from its own copy."""
    rows = whole.detach()
    if whole.ndim:
        rows = rows.narrow(0, *_C.owned_rows(len(whole), rank_in(mesh), mesh.size()))
    return rows.clone(memory_format=torch.contiguous_format)


def distribute(local: Tensor, whole: Tensor, mesh: DeviceMesh) -> DTensor:
    if not local.is_meta and local.device != device_of(mesh):
        local = local.to(device_of(mesh))
    return make_dtensor(local, mesh, placement_for(whole), whole.shape)


def shard(whole: Tensor, mesh: DeviceMesh) -> DTensor:
    return distribute(own_rows(whole, mesh), whole, mesh)


def unusual_strides(whole: Tensor) -> list[int]:
    """The strides of a channels-last or transposed parameter, and nothing for one that lies row by row."""
    dense = whole if whole.is_contiguous() else torch.empty_like(whole, device="meta")
    return [] if dense.is_contiguous() else list(dense.stride())
