"""How a parameter is cut into shards, and the DTensors that hold one rank's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from ... import _C
from ..._torch.internals import (
    completed,
    distribute_like,
    joined_mesh,
    local_of,
    make_dtensor,
    strided_shard,
    with_real_tensors,
)
from ..._torch.spmd_types import Annotations


@dataclass(frozen=True)
class WholeMesh:
    """Under `dp_mesh_dims`, parameters lie on a mesh that has both data-parallel dimensions and others."""

    mesh: DeviceMesh
    data_dims: tuple[int, ...]
    shard_dims: tuple[int, ...]  # Some of those.
    # What shards lie on. As under FSDP2, several dimensions that shard are one there.
    stored_mesh: DeviceMesh

    @classmethod
    @with_real_tensors
    def of(cls, mesh: DeviceMesh, names: Any, data_mesh: DeviceMesh) -> "WholeMesh":
        """`names` is torch's `DataParallelMeshDims`, and `data_mesh` has only those dimensions."""
        all_names = mesh.mesh_dim_names or ()
        shard_dims = tuple(map(all_names.index, names.shard_names))
        data_dims = (*map(all_names.index, names.replicate_names), *shard_dims)
        if len(shard_dims) < 2:
            return cls(mesh, data_dims, shard_dims, mesh)
        kept = [dim for dim in range(mesh.ndim) if dim == min(shard_dims) or dim not in data_dims]
        slices = [data_mesh if dim in shard_dims else mesh[all_names[dim]] for dim in kept]
        return cls(mesh, data_dims, shard_dims, joined_mesh(*slices))

    @property
    def other_dims(self) -> list[int]:
        """Those on which ranks differ by something else than their data."""
        return [dim for dim in range(self.mesh.ndim) if dim not in self.data_dims and self.mesh.size(dim) > 1]

    @property
    def dims_after_shards(self) -> list[int]:
        return [dim for dim in self.other_dims if dim > min(self.shard_dims, default=0)]

    def stored_placements(self, given: tuple[Placement, ...], own: Placement) -> tuple[Placement, ...]:
        if len(self.shard_dims) < 2:
            return tuple(own if dim in self.shard_dims else placement for dim, placement in enumerate(given))
        placements: list[Placement] = []
        for dim, placement in enumerate(given):
            if dim == min(self.shard_dims):
                placements += [own] if self.data_dims == self.shard_dims else [Replicate(), own]
            elif dim not in self.data_dims:
                placements.append(placement)
        return tuple(placements)

    def own_term(self, gradient: Any, placements: tuple[Placement, ...]) -> Tensor:
        """This rank's term of the sum over the data-parallel ranks, for a parameter that has these placements."""
        if any(gradient.placements[dim].is_partial() for dim in self.other_dims) and gradient.element_size() == 2:
            gradient = gradient.float()
        # The ranks share one gradient there, each with its own rows. The first of them sends it.
        shared = [dim for dim in self.data_dims if not isinstance(gradient.placements[dim], Partial | Replicate)]
        wanted = [
            gradient.placements[dim] if dim in self.data_dims and dim not in shared else placement
            for dim, placement in enumerate(placements)
        ]
        placed = gradient.redistribute(placements=wanted)
        term = placed.to_local() if placed.requires_grad else completed(local_of(placed))
        return term.new_zeros(term.shape) if any(map(self.mesh.get_local_rank, shared)) else term


@dataclass(frozen=True)
class Cut:
    """The last dimension of `mesh` cuts, and one before it replicates."""

    mesh: DeviceMesh
    compute_device: torch.device
    offloads: bool = False
    pins: bool = False
    dim: int = 0
    # Set if tensor parallelism has cut the parameter already. A unit then gathers this rank's part of it.
    parallel_mesh: DeviceMesh | None = None
    parallel_placements: tuple[Placement, ...] = ()
    whole_mesh: WholeMesh | None = None  # Under `dp_mesh_dims`. It is then the parallel mesh.
    annotations: Annotations | None = None  # Set if the forward takes the part as a plain tensor.
    is_uncut: bool = False  # The last dimension replicates too.

    @property
    def shards(self) -> int:
        return 1 if self.is_uncut else self.mesh.size(self.mesh.ndim - 1)

    @property
    def owner(self) -> int:
        return 0 if self.is_uncut else (self.mesh.get_coordinate() or [0])[-1]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.offloads else self.compute_device

    @property
    def is_gradient_wrapped(self) -> bool:
        """Whether it comes as a DTensor, or is a partial sum on each tensor-parallel rank."""
        if self.annotations is None:
            return self.parallel_mesh is not None
        return any(placement.is_partial() for placement in self.annotations.gradient_placements)

    def on_mesh(self, info: Any) -> "Cut":
        """`info` is one of torch's `DataParallelMeshInfo`."""
        names = getattr(info, "dp_mesh_dims", None)
        whole_mesh = None if names is None else WholeMesh.of(info.spmd_mesh, names, info.mesh)
        if info.shard_mesh_dim not in (None, info.mesh.ndim - 1):
            raise NotImplementedError(f"isoshard: only the last dimension of {info.mesh} can shard. Transpose it.")
        return replace(self, mesh=info.mesh, whole_mesh=whole_mesh, is_uncut=info.shard_mesh_dim is None)

    def of_parallel(self, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> "Cut":
        return replace(self, parallel_mesh=mesh, parallel_placements=placements)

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

    def shape_around(self, part: Tensor) -> torch.Size:
        """The whole parameter's shape, if each tensor-parallel rank has a part like this."""
        return torch.Size(size * self._count_pieces(dim) for dim, size in enumerate(part.shape))

    def for_forward(self, part: Tensor, shape: torch.Size) -> Tensor:
        """A gathered part, in the form that the parameter was given in."""
        return part if self.parallel_mesh is None or self.annotations else self.as_parallel(part, shape)

    def _count_pieces(self, dim: int, mesh_dims: Iterable[int] | None = None) -> int:
        """Into which tensor parallelism cuts that dimension of the parameter."""
        mesh, placements = self.parallel_mesh, self.parallel_placements
        mesh_dims = range(len(placements)) if mesh_dims is None else mesh_dims
        return 1 if mesh is None else math.prod(mesh.size(each) for each in mesh_dims if placements[each].is_shard(dim))

    def _placing(self, whole: Tensor) -> tuple[DeviceMesh, tuple[Placement, ...]]:
        # DTensor applies placements from the left, and here the ones on the right cut first.
        pieces = self._count_pieces(self.dim, self.whole_mesh.dims_after_shards if self.whole_mesh else None)
        own: Placement = strided_shard(self.dim, pieces) if pieces > 1 else Shard(self.dim)
        # A scalar has no rows to cut, so every rank keeps it.
        own = Replicate() if self.is_uncut or not whole.ndim else own
        if self.whole_mesh is not None:
            return self.whole_mesh.stored_mesh, self.whole_mesh.stored_placements(self.parallel_placements, own)
        mesh = self.mesh if self.parallel_mesh is None else joined_mesh(self.mesh, self.parallel_mesh)
        return mesh, (*(Replicate(),) * (self.mesh.ndim - 1), own, *self.parallel_placements)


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
