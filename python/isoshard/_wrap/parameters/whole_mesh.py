"""Parameters under `dp_mesh_dims`, which lie on a mesh that has both data-parallel dimensions and others."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate

from ..._torch.internals import completed, joined_mesh, local_of, with_real_tensors


@dataclass(frozen=True)
class WholeMesh:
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
