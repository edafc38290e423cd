"""Plain parameters whose place on a mesh is an annotation of the `spmd_types` package, as torchtitan's are."""

import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate

ATTRIBUTES = ("_local_type", "_partition_spec")


@dataclass(frozen=True, eq=False)
class Annotations:
    # By the mesh's dimension. Both are `Replicate` along the data-parallel ones.
    placements: tuple[Placement, ...]
    gradient_placements: tuple[Placement, ...]
    types: dict[Any, Any] | None = None  # By the axes that the model computes on.
    partition_spec: Any = None

    def put_on(self, gathered: Tensor) -> None:
        if self.types and (spmd := sys.modules["spmd_types"]).is_type_checking():
            spmd.assert_type(gathered, self.types, partition_spec=self.partition_spec)


def is_annotated(parameter: Tensor) -> bool:
    return (spmd := sys.modules.get("spmd_types")) is not None and bool(spmd.get_local_type(parameter))


def annotations_of(parameter: Tensor, name: str, mesh: DeviceMesh, other_dims: list[int]) -> Annotations:
    """`other_dims` are not data-parallel, and each must have a type."""
    spmd, names = sys.modules["spmd_types"], mesh.mesh_dim_names or ()
    given, partition_spec = spmd.get_local_type(parameter), spmd.get_partition_spec(parameter)
    types = given | (spmd.types.partition_spec_to_shard_types(partition_spec) if partition_spec else {})
    by_dim = {dim: types.pop(spmd.MeshAxis.of(mesh.get_group(dim)), None) for dim in other_dims}
    for dim, kind in by_dim.items():
        if kind in (None, spmd.V, spmd.P):
            raise ValueError(
                f"isoshard: {name} has {'no spmd type' if kind is None else f'the spmd type {kind.name}'} on the "
                f"mesh's dimension '{names[dim]}'. Annotate it there as R, I or S(dim)."
            )
    for axis, kind in types.items():
        if kind is not spmd.R:
            raise ValueError(
                f"isoshard: {name} has the spmd type {kind} on {axis}, which is data-parallel or not in the mesh. "
                "Annotate it there as R, or pass a mesh on which that axis is not among dp_mesh_dims."
            )

    def placements_for(kinds: dict[int, Any]) -> tuple[Placement, ...]:
        place = spmd.spmd_type_to_dtensor_placement
        return tuple(place(kinds[dim]) if dim in kinds else Replicate() for dim in range(mesh.ndim))

    # An axis that was left out is data-parallel. One that overlaps a given axis is of another view of the ranks.
    axes = spmd.current_mesh() or ()
    left_out = dict.fromkeys(axes, spmd.R) if given.keys() <= set(axes) else {}
    backward = {dim: kind.backward_type() for dim, kind in by_dim.items()}
    return Annotations(placements_for(by_dim), placements_for(backward), left_out | given, partition_spec)
