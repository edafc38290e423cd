"""`fully_shard` and `replicate`, and what takes the place of torch's own two `replicate`s."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup, fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import mark_as_sharded, mesh_info_for, with_real_tensors
from ..parameters import buffers, unset, unshared
from ..parameters.placing import Placing
from ..parameters.shards import Cut
from ..precision.policies import MixedPrecisionPolicy
from ..runtime import clearing, emptying, fsdp2_state, listeners, replicas, stages
from ..runtime.engines import default_device_type, default_mesh, device_of, require_supported
from ..runtime.model import Model, named_units
from ..runtime.unit import Unit, is_wrapped
from ..shards import filling, shard_data, views
from .modules import give_methods

Modules = TypeVar("Modules", bound=nn.Module | list[nn.Module])

_AS_STORED = MixedPrecisionPolicy()
_NO_OFFLOAD = OffloadPolicy()

# On import, since a model may be emptied before it is wrapped.
emptying.watch(Model.note_emptied)


def fully_shard(
    module: Modules,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy = _AS_STORED,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Modules:
    """Shards the parameters of `module` that no inner call has taken, as one unit. A list of modules is one unit too.

    Wrap inner modules first, and make the optimizer afterwards: the parameters are replaced by DTensors.

    `reshard_after_forward=False` keeps the unit gathered from its forward to its backward (ZeRO-2). `None` means
    that for the outermost unit, and `True` for the others. A mesh of two dimensions replicates over the first and
    shards over the second (HSDP). `dp_mesh_dims` names those dimensions in a larger mesh, and `shard_placement_fn`
    may give experts a mesh of their own. docs/migrating.md compares each option with FSDP2's.
    """
    modules = _checked(module)
    cut = _cut_for(mesh, dp_mesh_dims, offload_policy)
    _shard(modules, Placing(cut, choose=shard_placement_fn), mp_policy, ignored_params, reshard_after_forward)
    return module


fully_shard.state = fsdp2_state.state_of  # type: ignore[attr-defined]


def replicate_as_dtensors(
    module: Modules,
    *,
    mesh: DeviceMesh | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy = _AS_STORED,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Modules:
    """Torch's `replicate_with_fsdp.replicate`: `fully_shard` with one shard."""
    modules = _checked(module)
    cut = _cut_for(mesh, dp_mesh_dims, offload_policy)
    if dp_mesh_dims is not None and not cut.is_uncut:
        raise ValueError("isoshard: replicate got dp_mesh_dims with a dimension to shard over. Use fully_shard.")
    _shard(modules, Placing(replace(cut, is_uncut=True)), mp_policy, ignored_params, reshard_after_forward=False)
    return module


replicate_as_dtensors.state = fsdp2_state.state_of  # type: ignore[attr-defined]


def _shard(
    modules: list[nn.Module],
    placing: Placing,
    policy: fsdp.MixedPrecisionPolicy,
    ignored_params: Iterable[nn.Parameter] | None,
    reshard_after_forward: bool | int | None,
) -> None:
    after_forward = _shards_after_forward(reshard_after_forward, placing.cut.shards)
    unit = _wrap(modules, placing, policy, ignored_params)
    unit.reshards_if_nested = reshard_after_forward is None
    reshards = bool(reshard_after_forward) and (reshard_after_forward is True or reshard_after_forward != 1)
    for group in unit.groups:
        shards = group.store.placing.cut.shards
        fits = 0 < after_forward < shards and shards % after_forward == 0
        group.configure(reshard_after_forward=reshards, shards_after_forward=after_forward if fits else 0)
    for member in modules:
        if hasattr(member, "generate"):
            mark_as_sharded(member)


@with_real_tensors
def _cut_for(mesh: DeviceMesh | None, dp_mesh_dims: Any, offload_policy: OffloadPolicy) -> Cut:
    mesh = default_mesh(default_device_type()) if mesh is None else mesh
    if not isinstance(offload_policy, OffloadPolicy | None):
        raise TypeError(f"isoshard: offload_policy is {offload_policy!r}. Pass a CPUOffloadPolicy, or leave it out.")
    info = None if dp_mesh_dims is None else _data_parallel_part(mesh, dp_mesh_dims)
    require_supported(mesh if info is None else info.mesh)
    cut = Cut(mesh, device_of(mesh)) if info is None else Cut(mesh, device_of(mesh)).on_mesh(info)
    if not isinstance(offload_policy, CPUOffloadPolicy) or mesh.device_type == "cpu":
        return cut
    return replace(cut, offloads=True, pins=offload_policy.pin_memory)


def _data_parallel_part(mesh: DeviceMesh, dp_mesh_dims: Any) -> Any:
    if not hasattr(dp_mesh_dims, "shard_names"):
        raise TypeError(f"isoshard: dp_mesh_dims is {dp_mesh_dims!r}. Pass a DataParallelMeshDims, or leave it out.")
    names, known = [*dp_mesh_dims.replicate_names, *dp_mesh_dims.shard_names], getattr(mesh, "mesh_dim_names", None)
    if not names or names != [name for name in known or () if name in names]:
        raise ValueError(
            f"isoshard: dp_mesh_dims names {names}, and the mesh's dimensions are {known}. Name some of those, each "
            "once and in the mesh's order, with those that replicate before those that shard."
        )
    return mesh_info_for(mesh, dp_mesh_dims)


def _replica_cut_for(mesh: DeviceMesh, modules: list[nn.Module], ignored: Iterable[nn.Parameter]) -> Cut:
    """As under DDP, a model stays on its accelerator, which need not be the current one."""
    require_supported(mesh)
    parameters = {parameter for module in modules for parameter in module.parameters()}.difference(ignored)
    devices = {parameter.device for parameter in parameters if parameter.device.type == mesh.device_type}
    if len(devices) > 1:
        raise ValueError(
            f"isoshard: this {type(modules[0]).__name__} has parameters on {' and '.join(sorted(map(str, devices)))}. "
            "Move it to one device, or replicate each device's modules alone."
        )
    return Cut(mesh, devices.pop() if devices else device_of(mesh))


def _shards_after_forward(reshard_after_forward: object, shards: int) -> int:
    """One rank that keeps a copy is `False`, and all of them is `True`: both give 0."""
    if isinstance(reshard_after_forward, bool | None):
        return 0
    if not isinstance(reshard_after_forward, int) or reshard_after_forward < 1 or shards % reshard_after_forward:
        raise ValueError(
            f"isoshard: reshard_after_forward is {reshard_after_forward!r}. Use True, False, None, or a divisor of "
            f"the {shards} shards."
        )
    return 0 if reshard_after_forward in (1, shards) else reshard_after_forward


def replicate(
    module: Modules,
    *,
    mesh: DeviceMesh | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy = _AS_STORED,
    ignored_params: set[nn.Parameter] | None = None,
    broadcast_buffers: bool = True,
) -> Modules:
    """DDP on the same engine: every rank keeps the whole parameters, starting from rank 0's values.

    The module changes in place, and keeps its parameters and their names. One call is enough: its gradients are
    exchanged in buckets while the backward goes on. With
    `broadcast_buffers=False` on a unit or on its root, each rank keeps its own buffers. It also keeps whatever the
    module tells DDP to ignore.
    """
    modules = _checked(module)
    if mesh is None:
        devices = (p.device.type for module in modules for p in module.parameters() if not p.is_meta)
        mesh = default_mesh(next(devices, None) or default_device_type())
    for member in modules:
        follow_ddps_ignore_list(member)
    ignored = [*(ignored_params or ()), *unshared.parameters_in(modules)]
    cut = _replica_cut_for(mesh, modules, ignored)
    unit = _wrap(modules, Placing(cut, is_replicated=True), mp_policy, ignored)
    unit.broadcasts_buffers = bool(broadcast_buffers)
    shared = [*unit.shared_buffers(), *(entry.stored for entry in unit.entries)]
    # A model on the meta device has no values yet. Its first forward does this.
    if not unit.is_fake and not any(tensor.is_meta for tensor in shared):
        _C.Unit.link([(unit.label, unit.core)])
        replicas.require_same_unsharded_parts([unit])
        replicas.keep_in_step([unit])
    return module


def follow_ddps_ignore_list(model: nn.Module) -> None:
    """Call it before replicating the model or any of its blocks."""
    if not (named := [*unshared.named_for_ddp(model)]):
        return
    inner = [unit for unit in named_units(model) if unit.placing.is_replicated]
    taken = {id(entry.stored) for unit in inner for entry in unit.entries}
    taken |= {id(buffer) for unit in inner if unit.broadcasts_buffers for buffer in unit.shared_buffers()}
    for name, module, attribute in named:
        if id(getattr(module, attribute)) in taken:
            raise RuntimeError(
                f"isoshard: this {type(model).__name__} tells DDP to ignore '{name}', but an earlier replicate call "
                "has already given it rank 0's values. Before wrapping the blocks, pass the names to "
                "DistributedDataParallel._set_params_and_buffers_to_ignore_for_model, which every call sees."
            )
    for _, module, attribute in named:
        unshared.note(module, [attribute])


def _checked(module: nn.Module | list[nn.Module]) -> list[nn.Module]:
    modules = list(module) if isinstance(module, list) else [module]
    if not modules:
        raise ValueError("isoshard: the list of modules is empty.")
    for member in modules:
        name = type(member).__name__
        if not isinstance(member, nn.Module):
            raise TypeError(f"isoshard: a {name} cannot be wrapped. Pass an nn.Module, or a list of them.")
        if isinstance(member, (nn.ModuleList, nn.ModuleDict)) and type(member).forward is nn.Module.forward:
            raise ValueError(f"isoshard: a {name} has no forward to gather for. Wrap each module in it.")
        if is_wrapped(member):
            raise ValueError(f"isoshard: this {name} is already wrapped. Wrap each module once.")
    inner = {child for member in modules for child in member.modules() if child is not member}
    return [member for member in dict.fromkeys(modules) if member not in inner]


def _wrap(
    modules: list[nn.Module],
    placing: Placing,
    policy: fsdp.MixedPrecisionPolicy,
    ignored_params: Iterable[nn.Parameter] | None,
) -> Unit:
    ignored = list(ignored_params or ())
    for prepare in listeners.before_wrapping:
        prepare(modules, placing, ignored)
    empty = buffers.partly_marked(child for module in modules for child in module.modules())
    unit = Unit(modules, placing, policy, ignored)
    Model(unit)
    for module, name in empty:
        unset.mark(module.get_parameter(name))
    for module in modules:
        give_methods(module, placing.is_replicated)
    clearing.watch(unit)
    stages.watch()
    fsdp2_state.register(unit)
    if not placing.is_replicated:
        shard_data.watch()
        views.watch()
        filling.watch()
    for include in listeners.after_wrapping:
        include(unit)
    return unit


# They choose DDP's buckets and checks, or say where the model already is.
_HARMLESS = {
    *("bucket_cap_mb", "bucket_cap_mb_list", "gradient_as_bucket_view", "find_unused_parameters", "static_graph"),
    *("check_reduction", "skip_all_reduce_unused_params", "batched_grad_copy", "device_id", "output_device"),
}


def replicate_like_ddp(
    module: nn.Module,
    ignored_modules: Iterable[nn.Module] | None = None,
    *,
    device_mesh: DeviceMesh | None = None,
    process_group: ProcessGroup | None = None,
    broadcast_buffers: bool = True,
    **options: Any,
) -> nn.Module:
    """Torch's composable `replicate`, which takes DDP's arguments."""
    if unknown := sorted(options.keys() - _HARMLESS):
        raise NotImplementedError(f"isoshard: replicate does not support DDP's option {unknown[0]}. Leave it out.")
    if device_mesh is None and process_group is not None:
        device_mesh = DeviceMesh.from_group(process_group, next(module.parameters()).device.type)
    left_out = [inner for child in ignored_modules or () for inner in child.modules()]
    ignored = {parameter for child in left_out for parameter in child.parameters(recurse=False)}
    for child in left_out:
        unshared.note(child, dict(child.named_buffers(recurse=False)))
    if any(isinstance(parameter, DTensor) for parameter in set(module.parameters()) - ignored):
        return replicate_as_dtensors(module, mesh=device_mesh, ignored_params=ignored)
    return replicate(module, mesh=device_mesh, ignored_params=ignored, broadcast_buffers=broadcast_buffers)
