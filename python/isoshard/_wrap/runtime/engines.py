"""Finds the mesh to run on, and the engine that serves it."""

import atexit
import functools
import json
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ... import _C
from ..._torch import internals
from .exiting import WaitsForWorkersWhenFreed

_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

# Engines last as long as their process group. Left to the garbage collector, they would end at different times on
# different ranks, and one rank would start a new engine while another went on with the old.
_engines: dict[tuple[dist.ProcessGroup | None, torch.device, tuple[object, ...]], _C.Engine] = {}
_world_meshes: dict[tuple[dist.ProcessGroup | None, str], DeviceMesh] = {}
_flat_groups: dict[tuple[dist.ProcessGroup | None, tuple[int, ...]], dist.ProcessGroup] = {}
# The groups of a mesh's dimensions, by the flat group and their places in it.
_subgroups: dict[tuple[dist.ProcessGroup | None, tuple[int, ...]], dist.ProcessGroup] = {}
_CACHES: list[dict[Any, Any]] = [_subgroups, _flat_groups, _engines, _world_meshes]
for _cache in _CACHES:
    atexit.register(_cache.clear)
# Any exit handler may run a collective. Python frees their arguments after the last of them, and then shuts down.
atexit.register(id, WaitsForWorkersWhenFreed())


def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def is_launched() -> bool:
    """Whether torchrun started this process as one of several. Another launcher's ranks must not run alone."""
    launcher = next((name for name in _RANK_COUNTS if name in os.environ), None)
    if launcher is None or os.environ[launcher] == "1":
        return False
    if launcher != "WORLD_SIZE":
        raise RuntimeError(
            f"isoshard: {launcher} is {os.environ[launcher]}, but there is no process group. "
            "Call torch.distributed.init_process_group first, or start the script with torchrun."
        )
    return True


@internals.with_real_tensors
def default_mesh(device_type: str) -> DeviceMesh:
    """All ranks. Under torchrun this starts the process group if the script has not."""
    if not dist.is_initialized():
        if not is_launched():
            return internals.mesh_without_process_group(device_type)
        dist.init_process_group()
    key = (dist.group.WORLD, device_type)
    if key not in _world_meshes:
        _world_meshes[key] = init_device_mesh(device_type, (dist.get_world_size(),))
    return _world_meshes[key]


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.accelerator.current_device_index())


@internals.with_real_tensors
def group_of(mesh: DeviceMesh, dims: Sequence[int] | None = None) -> dist.ProcessGroup | None:
    """This rank and those along `dims` of the mesh, by default all. `None` if it is alone.

    Collective the first time, if they span several dimensions.
    """
    spanned = [dim for dim in (range(mesh.ndim) if dims is None else dims) if mesh.size(dim) > 1]
    if len(spanned) < 2:
        return mesh.get_group(spanned[0]) if spanned else None
    place = tuple(slice(None) if dim in spanned else index for dim, index in enumerate(mesh.get_coordinate() or ()))
    ranks = sorted(mesh.mesh[place].flatten().tolist())
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    return _group_among(ranks, internals.timeout_of(mesh.get_group(spanned[0]), device_of(mesh)))


def _group_among(ranks: list[int], timeout: timedelta | None) -> dist.ProcessGroup:
    key = (dist.group.WORLD, tuple(ranks))
    if key not in _flat_groups:
        _flat_groups[key] = internals.new_group_among(ranks, timeout)
    return _flat_groups[key]


def engine_for(mesh: DeviceMesh, dims: Sequence[int] | None = None, device: torch.device | None = None) -> _C.Engine:
    """Collective the first time that it sees those ranks."""
    return engine_on(group_of(mesh, dims), device or device_of(mesh))


def engine_on(group: dist.ProcessGroup | None, device: torch.device) -> _C.Engine:
    if device.type == "cpu":
        device = torch.device("cpu")
    elif device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    key = (group, device, tuple(_C.settings_from_environment().values()))
    if key not in _engines:
        _forget_destroyed_groups()
        _engines[key] = _connect(group, device)
    return _engines[key]


def share_json(engine: _C.Engine, purpose: str, value: object) -> list[Any]:
    """Collective. Returns every rank's value."""
    return [json.loads(message) for message in engine.share(purpose, json.dumps(value).encode())]


def lend_subgroups(mesh: DeviceMesh) -> None:
    """Lets the engine run HSDP's transfers on the mesh's own groups."""
    if (flat := group_of(mesh)) is None or min(mesh.shape) == 1 or mesh.ndim == 1:
        return
    _forget_destroyed_groups()
    for group in mesh.get_all_groups():
        places = tuple(dist.get_group_rank(flat, rank) for rank in dist.get_process_group_ranks(group))
        _subgroups.setdefault((flat, places), group)


@internals.with_real_tensors
def require_supported(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"isoshard: mesh is a {type(mesh).__name__}. Pass a DeviceMesh, or leave it unset.")
    if mesh.ndim > 2:
        raise ValueError(
            f"isoshard: the mesh has {mesh.ndim} dimensions. Pass its data-parallel ones: one to shard over, or one "
            "to replicate over and one to shard over."
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"isoshard: rank {dist.get_rank()} is not in {mesh}. Wrap only on the ranks of the mesh.")
    if (group := group_of(mesh)) and mesh.mesh.flatten().tolist() != dist.get_process_group_ranks(group):
        raise NotImplementedError(f"isoshard: {mesh} does not list its ranks in its process group's order. Sort them.")


@functools.cache
def own_engine() -> _C.Engine:
    """This rank alone. The others are made from it, so that all of this rank's models share one scheduler."""
    return _C.Engine()


def _connect(group: dist.ProcessGroup | None, device: torch.device) -> _C.Engine:
    if group is not None and not internals.carries(group, device.type):
        raise ValueError(
            f"isoshard: the mesh is on {device.type}, and its process group has no back end for that. Pass a mesh on "
            "the group's device, or start the group with both, as in init_process_group('cpu:gloo,cuda:nccl')."
        )
    timeout = None if group is None else internals.timeout_of(group, device)
    on_cpu = group if group is not None and internals.carries(group, "cpu") else None
    spans_hosts = False

    def subgroup(places: list[int]) -> dist.ProcessGroup | None:
        """The mesh's own if it has one. Each host, and each place on the hosts, gets a new one."""
        lent, world = _subgroups.get((group, tuple(places))), dist.group.WORLD
        if lent is not None or not spans_hosts or group is None:
            return lent
        if world is None or not internals.carries(world, device.type):
            return None  # A new group gets the world's back ends.
        return _group_among([dist.get_global_rank(group, place) for place in places], timeout)

    engine = own_engine().on_mesh(group, on_cpu, device, timeout, subgroup)
    spans_hosts = group is not None and 1 < engine.ranks_per_host < group.size()
    return engine


def _forget_destroyed_groups() -> None:
    outdated = {flat for (flat, _), group in _subgroups.items() if internals.is_destroyed(group)}
    for cache in reversed(_CACHES):
        for key in [key for key in cache if key[0] is not None]:
            # An engine holds the subgroups that it was lent. A flat group outlives them.
            if internals.is_destroyed(key[0]) or (key[0] in outdated and cache is not _flat_groups):
                del cache[key]
