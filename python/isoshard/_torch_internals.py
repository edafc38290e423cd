"""Every private torch name that the package uses, so that a new torch release breaks one file."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

# What wrappers put into parameters' names.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def child_slots(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def local_of(tensor: Tensor) -> Tensor:
    """This rank's part, without the autograd node that `to_local` adds."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def distribute_like(local: Tensor, model: Tensor) -> Tensor:
    """`local` as a part of a tensor that is laid out like `model`. Many times quicker than `from_local`."""
    if not isinstance(model, DTensor):
        return local
    if local.dtype != model.dtype:
        return DTensor.from_local(local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
    return DTensor(local, model._spec, requires_grad=False)


def run_post_accumulate_hooks(parameter: Tensor) -> None:
    for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
        hook(parameter)


def mesh_without_process_group(device_type: str) -> DeviceMesh:
    return DeviceMesh(device_type, [0], _init_backend=False, _rank=0)


def carries_cpu_tensors(group: dist.ProcessGroup) -> bool:
    return any(device.type == "cpu" for device in group._device_types)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    options = getattr(group._get_backend(device), "options", None)
    return cast("timedelta | None", getattr(options, "_timeout", None))


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in dist.distributed_c10d._world.pg_map


def active_function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
