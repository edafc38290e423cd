"""Torch's composable `replicate`, which takes DDP's arguments."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..parameters import unshared
from .wrap import replicate, replicate_as_dtensors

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
    process_group: torch.distributed.ProcessGroup | None = None,
    broadcast_buffers: bool = True,
    **options: Any,
) -> nn.Module:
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
