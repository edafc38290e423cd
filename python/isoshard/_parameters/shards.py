"""How a parameter is cut into shards, and the DTensors that hold one rank's."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from .. import _C
from .._compat.torch_internals import completed, distribute_like, joined_mesh, local_of, make_dtensor, strided_shard


@dataclass(frozen=True)
class Cut:
    """The last dimension of `mesh` cuts, and one before it replicates."""

    mesh: DeviceMesh
    compute_device: torch.device
    offloads: bool = False
    pins: bool = False
    dim: int = 0
    # For a parameter that tensor parallelism has cut already. A unit then gathers this rank's part of it.
    parallel_mesh: DeviceMesh | None = None
    parallel_placements: tuple[Placement, ...] = ()

    @property
    def shards(self) -> int:
        return self.mesh.size(self.mesh.ndim - 1)

    @property
    def owner(self) -> int:
        return (self.mesh.get_coordinate() or [0])[-1]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.offloads else self.compute_device

    def of_parallel(self, parameter: DTensor) -> "Cut":
        return replace(self, parallel_mesh=parameter.device_mesh, parallel_placements=parameter.placements)

    def made(self, tensor: Tensor) -> bool:
        """Whether the tensor is a shard that is cut in this way."""
        return isinstance(tensor, DTensor) and (tensor.device_mesh, tensor.placements) == self._placing(tensor)

    def part_of(self, whole: Tensor) -> Tensor:
        """What the unit gathers: all of it, but for tensor parallelism."""
        if self.parallel_mesh is not None and not isinstance(whole, DTensor):
            whole = distribute_tensor(whole.detach(), self.parallel_mesh, self.parallel_placements, src_data_rank=None)
        return local_of(whole).detach()

    def own_rows(self, part: Tensor) -> Tensor:
        """Needs no communication: each rank cuts its rows from its own copy."""
        rows = part.detach()
        if part.ndim:
            rows = rows.narrow(self.dim, *_C.owned_rows(part.shape[self.dim], self.owner, self.shards))
        return rows.clone(memory_format=torch.contiguous_format)

    def distribute(self, local: Tensor, whole: Tensor) -> DTensor:
        if not local.is_meta and local.device != self.device:
            local = local.to(self.device)
        if self.pins and not local.is_meta:
            local = local.pin_memory()
        return make_dtensor(local, *self._placing(whole), whole.shape)

    def shard(self, whole: Tensor) -> DTensor:
        return self.distribute(self.own_rows(self.part_of(whole)), whole)

    def as_parallel(self, part: Tensor, shape: torch.Size) -> DTensor:
        assert self.parallel_mesh is not None
        return make_dtensor(part, self.parallel_mesh, self.parallel_placements, shape)

    def _placing(self, whole: Tensor) -> tuple[DeviceMesh, tuple[Placement, ...]]:
        # A scalar has no rows to cut, so every rank keeps it.
        own: Placement = Shard(self.dim) if whole.ndim else Replicate()
        replicas = (Replicate(),) * (self.mesh.ndim - 1)
        if self.parallel_mesh is None:
            return self.mesh, (*replicas, own)
        # DTensor applies placements from the left, and here the ones on the right cut first.
        pieces = 1
        for size, placement in zip(self.parallel_mesh.shape, self.parallel_placements, strict=True):
            pieces *= size if placement.is_shard(self.dim) else 1
        own = strided_shard(self.dim, pieces) if pieces > 1 else own
        return joined_mesh(self.mesh, self.parallel_mesh), (*replicas, own, *self.parallel_placements)


def placed_like(tensor: Tensor, shard: DTensor) -> Tensor:
    """A whole tensor, or a DTensor of any placement, cut like `shard`. Collective unless each rank has its part."""
    mesh, placements = shard.device_mesh, shard.placements
    if isinstance(tensor, DTensor) and tensor.device_mesh == mesh:
        placed = cast(DTensor, tensor.detach()).redistribute(placements=placements)
    else:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.to_dense()
        placed = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    return distribute_like(completed(local_of(placed)).to(local_of(shard).device).contiguous(), shard)


def unusual_strides(whole: Tensor) -> list[int]:
    """The strides of a channels-last or transposed parameter, and nothing for one that lies row by row."""
    dense = whole if whole.is_contiguous() else torch.empty_like(whole, device="meta")
    return [] if dense.is_contiguous() else list(dense.stride())
