"""Under the switch, `DistributedDataParallel` replicates its module, and then only passes calls on to it.

The class stays torch's, with its checks and attributes. The options that tune its buckets change nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join, JoinHook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .._torch import patching
from .._torch.ddp import NoReducer, is_compiled, joinables_of, refuse_hook, replace_reducer
from .._torch.internals import not_traced
from .._torch.patching import around
from .._wrap.api.auto import units_of
from .._wrap.api.modules import WrappedModule
from .._wrap.api.wrap import follow_ddps_ignore_list, replicate, replicate_as_dtensors
from .._wrap.runtime.engines import default_mesh, engine_for, group_of
from .._wrap.runtime.model import named_units, unit_holding
from .._wrap.runtime.unit import is_wrapped

_SYNC = "require_backward_grad_sync"  # DDP's `no_sync` sets it.
# The engine names this in its error if another rank is elsewhere.
_END_OF_JOIN = (
    "the end of DDP's join, which cannot even out inputs in reproducible mode (give every rank the whole dataset, "
    "through a DataLoader with a DistributedSampler)"
)


def replace() -> None:
    replace_reducer(_replicate)
    patching.replace(DistributedDataParallel, "forward", _forward)
    patching.replace(DistributedDataParallel, "register_comm_hook", _register_comm_hook)
    patching.replace(DistributedDataParallel, _SYNC, property(lambda ddp: vars(ddp)[_SYNC], _set_sync))
    patching.replace(DistributedDataParallel, "join_hook", lambda *args, **kwargs: JoinHook())

    @around(DistributedDataParallel, "__init__")
    def _(start: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        options = inspect.signature(start).bind(ddp, *args, **kwargs).arguments
        if options.get("mixed_precision") is not None:
            raise RuntimeError(
                "isoshard: in reproducible mode, DDP cannot cast parameters. Leave mixed_precision out, and use "
                "torch.autocast, or isoshard.replicate with an mp_policy."
            )
        if options.get("process_group") is None and (mesh := options.get("device_mesh")) and mesh.ndim == 1:
            # Given the mesh, DDP would hide tensor-parallel parameters behind local ones.
            ddp.device_mesh = mesh
            options |= {"process_group": mesh.get_group(), "device_mesh": None}
        # `replicate` copies rank 0's values, and the parameters that DDP would reduce late are summed with the rest.
        start(**options | {"init_sync": False, "delay_all_reduce_named_params": None, "param_to_hook_all_reduce": None})
        _require_replicated(ddp)

    @around(Join, "__exit__")
    def _(leave: Callable[..., None], join: Join, kind: type | None, *details: Any) -> None:
        for ddp in joinables_of(join) if kind is None else ():
            if isinstance(ddp, DistributedDataParallel):
                engine_for(_mesh_of(ddp), device=ddp.device).share(_END_OF_JOIN, b"")
        leave(join, kind, *details)


def _mesh_of(ddp: Any) -> DeviceMesh:
    if (mesh := vars(ddp).get("device_mesh")) is not None:
        return mesh  # type: ignore[no-any-return]
    if ddp.process_group is dist.group.WORLD:
        return default_mesh(ddp.device_type)
    return DeviceMesh.from_group(ddp.process_group, ddp.device_type)


def _replicate(ddp: Any) -> None:
    """Collective, unless an earlier wrapper has taken the module, as when a DDP is copied."""
    module, mesh = ddp.module, _mesh_of(ddp)
    holders = {unit_holding(p) for p in module.parameters() if p.requires_grad}
    if any(unit is not None and unit.groups[0].process_group is not group_of(mesh) for unit in holders):
        raise RuntimeError(
            f"isoshard: this {type(module).__name__} is already wrapped, on another process group than DDP's. Wrap it "
            "once, or give DDP a new model and load this one's state_dict() into it."
        )
    if is_wrapped(module) or None not in holders:
        return
    follow_ddps_ignore_list(module)
    wrap: Any = replicate_as_dtensors if any(isinstance(p, DTensor) for p in module.parameters()) else replicate
    # Units for blocks let their exchanges overlap the backward, but would cut a compiled graph into pieces.
    traced = {
        inner for outer in filter(is_compiled, module.modules()) for inner in outer.modules() if inner is not outer
    }
    for blocks in filter(traced.isdisjoint, units_of(module)):
        wrap(blocks, mesh=mesh)
    wrap(module, mesh=mesh)
    # Only now, since buffers always start from rank 0's: they are the ones that a single rank would have had.
    next(iter(named_units(module))).broadcasts_buffers = bool(ddp.broadcast_buffers)


@not_traced
def _forward(ddp: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    _require_replicated(ddp)
    return ddp.module(*inputs, **kwargs)


@not_traced
def _require_replicated(ddp: Any) -> None:
    if not isinstance(ddp.reducer, NoReducer):
        raise RuntimeError(
            "isoshard: this DDP sums gradients in an order that depends on the ranks. Call reproducible() before "
            "making it, or use isoshard.replicate in its place."
        )


def _set_sync(ddp: Any, synchronises: bool) -> None:
    """It changes no sum, but it tells the clock which micro-batch is a step's last."""
    vars(ddp)[_SYNC] = synchronises
    for unit in named_units(ddp):
        cast(WrappedModule, unit.modules[0]).set_requires_gradient_sync(synchronises, recurse=False)


def _register_comm_hook(ddp: Any, state: object, hook: object) -> None:
    if hook is not allreduce_hook or state not in (None, ddp.process_group):  # That is what DDP does anyway.
        refuse_hook()
