"""Decides how each parameter of a unit is stored, from the options of `fully_shard` and the parameter itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .._compat.torch_internals import is_wrapper, local_of, with_real_tensors
from . import subclasses
from .shards import Cut


@dataclass(frozen=True)
class Placing:
    cut: Cut  # For a parameter that asks for nothing else.
    is_replicated: bool = False
    choose: Callable[[nn.Parameter], Any] | None = None

    @property
    def mesh(self) -> DeviceMesh:
        return self.cut.mesh

    @property
    def replicas(self) -> int:
        return 1 if self.is_replicated else self.mesh.size() // self.cut.shards

    def cut_for(self, parameter: nn.Parameter, name: str, earlier: Cut | None) -> Cut:
        """`earlier` is the cut of a parameter of the same shape that this one replaces."""
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"isoshard: {name} has no shape yet. Run one forward before wrapping a lazy module.")
        if parameter.layout != torch.strided or parameter.is_quantized:
            raise _refusal(name, "is not a dense tensor")
        if isinstance(parameter, DTensor):
            return self._cut_for_dtensor(parameter, name, earlier)
        if not self.is_replicated and (reason := subclasses.refusal_for(parameter, self.cut.shards)):
            raise _refusal(name, f"is a {type(parameter).__name__}, {reason}")
        return earlier or replace(self.cut, dim=self._dim_for(parameter, name))

    @with_real_tensors
    def _cut_for_dtensor(self, parameter: Any, name: str, earlier: Cut | None) -> Cut:
        mesh, placements = parameter.device_mesh, parameter.placements
        as_cut = replace(self.cut, dim=getattr(placements[-1], "dim", 0))
        for cut in () if self.is_replicated else (earlier, as_cut):
            if cut is not None and cut.made(parameter):
                return cut
        shared_ranks = set(mesh.mesh.flatten().tolist()) & set(self.mesh.mesh.flatten().tolist())
        is_parallel = len(shared_ranks) == 1 and not any(placement.is_partial() for placement in placements)
        if self.is_replicated or not is_parallel or is_wrapper(local_of(parameter)):
            raise _refusal(name, f"is a DTensor with placements {placements} on {mesh}")
        if not mesh.mesh_dim_names or not self.mesh.mesh_dim_names:
            raise ValueError(
                f"isoshard: {name} is tensor-parallel, so its mesh and the unit's must be named slices of one mesh, "
                "such as mesh['tp'] and mesh['dp']."
            )
        return replace(self.cut.of_parallel(parameter), dim=self._dim_for(parameter, name))

    def _dim_for(self, parameter: nn.Parameter, name: str) -> int:
        chosen = None if self.choose is None else self.choose(parameter)
        if hasattr(chosen, "mesh_info"):  # Torch's ShardPlacementResult.
            if getattr(chosen.mesh_info, "mesh", self.mesh) != self.mesh:  # type: ignore[union-attr]
                raise NotImplementedError(
                    f"isoshard: shard_placement_fn gave {name} a mesh of its own. Wrap its module first, on that."
                )
            chosen = chosen.placement  # type: ignore[union-attr]
        if chosen is None or parameter.ndim == 0:
            return 0
        if not isinstance(chosen, Shard) or not -parameter.ndim <= chosen.dim < parameter.ndim:
            raise ValueError(
                f"isoshard: shard_placement_fn gave {chosen!r} for {name}, of shape {list(parameter.shape)}. "
                "Return None, or a Shard of one of its dimensions."
            )
        if chosen.dim % parameter.ndim and is_wrapper(local_of(parameter)):
            raise _refusal(name, f"is a {type(parameter).__name__}, which is cut by rows alone")
        return chosen.dim % parameter.ndim


def _refusal(name: str, problem: str) -> NotImplementedError:
    return NotImplementedError(f"isoshard: {name} {problem}. That is not supported: pass it in ignored_params.")
