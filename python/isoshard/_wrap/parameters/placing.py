"""Decides how each parameter of a unit is stored, from the options of `fully_shard` and the parameter itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..._torch import spmd_types
from ..._torch.internals import local_of, with_real_tensors
from . import subclasses
from .shards import Cut


@dataclass(frozen=True)
class Placing:
    cut: Cut  # A parameter gets this one unless it asks for another.
    is_replicated: bool = False
    choose: Callable[[nn.Parameter], Any] | None = None

    @property
    def mesh(self) -> DeviceMesh:
        return self.cut.mesh

    @property
    def replicas(self) -> int:
        return 1 if self.is_replicated else self.mesh.size() // self.cut.shards

    @with_real_tensors
    def on_mesh_of(self, parameter: nn.Parameter) -> "Placing":
        """Itself, unless `shard_placement_fn` gives the parameter another mesh."""
        info = getattr(self.choose and self.choose(parameter), "mesh_info", None)
        cut = self.cut if info is None else self.cut.on_mesh(info)
        return self if cut == self.cut else replace(self, cut=cut)

    def cut_for(self, parameter: nn.Parameter, name: str, earlier: Cut | None) -> Cut:
        """`earlier` is the cut of a parameter that this one replaces."""
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"isoshard: {name} has no shape yet. Run one forward before wrapping a lazy module.")
        if parameter.layout != torch.strided or parameter.is_quantized:
            raise _refusal(name, "is not a dense tensor")
        if isinstance(parameter, DTensor):
            if made := self._cut_that_made(parameter, earlier):
                return made
            cut = self._cut_for_dtensor(parameter, name)
        elif earlier is not None and not spmd_types.is_annotated(parameter):
            cut = earlier
        else:
            cut = self._cut_for_plain(parameter, name)
        if cut is not earlier:
            cut = replace(cut, dim=self._dim_for(parameter, name))
        if not self.is_replicated and (reason := subclasses.refusal_for(local_of(parameter), cut)):
            raise _refusal(name, f"is a {type(local_of(parameter)).__name__}, {reason}")
        return cut

    @with_real_tensors
    def _cut_that_made(self, parameter: DTensor, earlier: Cut | None) -> Cut | None:
        as_cut = replace(self.cut, dim=getattr(parameter.placements[-1], "dim", 0))
        cuts = () if self.is_replicated else (earlier,) if self.cut.whole_mesh else (earlier, as_cut)
        return next((cut for cut in cuts if cut is not None and cut.made(parameter)), None)

    @with_real_tensors
    def _cut_for_dtensor(self, parameter: Any, name: str) -> Cut:
        mesh, placements, whole_mesh = parameter.device_mesh, parameter.placements, self.cut.whole_mesh
        is_partial = any(placement.is_partial() for placement in placements)
        if whole_mesh is not None:
            if mesh != whole_mesh.mesh or is_partial or any(placements[d] != Replicate() for d in whole_mesh.data_dims):
                raise ValueError(
                    f"isoshard: {name} has placements {placements} on {mesh}. With dp_mesh_dims, it must lie on the "
                    "mesh that you pass, and be Replicate() along the data-parallel dimensions."
                )
            return self.cut.of_parallel(mesh, placements)
        shared_ranks = set(mesh.mesh.flatten().tolist()) & set(self.mesh.mesh.flatten().tolist())
        if self.is_replicated or len(shared_ranks) != 1 or is_partial:
            raise NotImplementedError(
                f"isoshard: {name} is a DTensor with placements {placements} on {mesh}, which is not supported in a "
                f"unit on {self.mesh}. Use fully_shard, and give it the ranks that hold the same part of it: through "
                "shard_placement_fn or a unit of its own for experts, or through dp_mesh_dims for a whole mesh."
            )
        if not mesh.mesh_dim_names or not self.mesh.mesh_dim_names:
            raise ValueError(
                f"isoshard: {name} is tensor-parallel, so its mesh and the unit's must be named slices of one mesh, "
                "such as mesh['tp'] and mesh['dp']."
            )
        return self.cut.of_parallel(mesh, placements)

    @with_real_tensors
    def _cut_for_plain(self, parameter: nn.Parameter, name: str) -> Cut:
        whole_mesh, is_annotated = self.cut.whole_mesh, spmd_types.is_annotated(parameter)
        if whole_mesh is None:
            if is_annotated and not self.is_replicated and self.mesh.size() < dist.get_world_size():
                raise ValueError(f"isoshard: {name} has spmd types. Pass the whole mesh, and dp_mesh_dims.")
            return self.cut
        if not is_annotated and whole_mesh.other_dims:
            raise ValueError(
                f"isoshard: {name} is a plain tensor, so nothing says how it lies on {whole_mesh.mesh}. With "
                "dp_mesh_dims, make it a DTensor on that mesh, or annotate it with spmd_types."
            )
        if is_annotated:
            annotations = spmd_types.annotations_of(parameter, name, whole_mesh.mesh, whole_mesh.other_dims)
        else:
            everywhere = (Replicate(),) * whole_mesh.mesh.ndim
            annotations = spmd_types.Annotations(everywhere, everywhere)
        return replace(self.cut.of_parallel(whole_mesh.mesh, annotations.placements), annotations=annotations)

    def _dim_for(self, parameter: nn.Parameter, name: str) -> int:
        chosen = None if self.choose is None else self.choose(parameter)
        chosen = getattr(chosen, "placement", chosen)  # It may be torch's ShardPlacementResult.
        if chosen is None or parameter.ndim == 0:
            return 0
        if not isinstance(chosen, Shard) or not -parameter.ndim <= chosen.dim < parameter.ndim:
            raise ValueError(
                f"isoshard: shard_placement_fn gave {chosen!r} for {name}, of shape {list(parameter.shape)}. "
                "Return None, or a Shard of one of its dimensions."
            )
        return chosen.dim % parameter.ndim


def _refusal(name: str, problem: str) -> NotImplementedError:
    return NotImplementedError(f"isoshard: {name} {problem}. That is not supported: pass it in ignored_params.")
