"""The ways in which `parity` can run a model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard as stock_fully_shard
from torch.nn.parallel import DistributedDataParallel

from ..._torch.pytrees import cast_floats
from ..._wrap.api.auto import units_of
from ..._wrap.api.controls import set_embedding_accumulation
from ..._wrap.api.wrap import fully_shard
from ..._wrap.precision.lookups import is_table
from ..._wrap.precision.policies import MixedPrecisionPolicy
from ..._wrap.runtime.engines import default_mesh


@dataclass(frozen=True)
class SetUp:
    """`wrap` takes a newly built model, and returns the one to run. Its gradients must be means over ranks.

    With `autocast`, the loss is computed under autocast to the compute dtype. Otherwise `wrap` does the casting.
    """

    wrap: Callable[[nn.Module], nn.Module]
    autocast: bool = False


def named_set_ups(dtype: torch.dtype) -> dict[str, SetUp]:
    policy = MixedPrecisionPolicy(dtype, torch.promote_types(dtype, torch.float32))
    return {
        "ddp": SetUp(functools.partial(DistributedDataParallel, find_unused_parameters=True), autocast=True),
        "fsdp2": SetUp(functools.partial(_shard, stock_fully_shard, policy)),
        "isoshard": SetUp(functools.partial(_shard, fully_shard, policy)),
    }


def device_type_of(model: nn.Module) -> str:
    return next(model.parameters()).device.type


def _shard(shard: Callable[..., Any], policy: MixedPrecisionPolicy, model: nn.Module) -> nn.Module:
    mesh = default_mesh(device_type_of(model))
    _cast_running_statistics(model, policy.param_dtype)
    for module in [*units_of(model), model]:
        shard(module, mesh=mesh, mp_policy=policy)
    return model


def _cast_running_statistics(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Batch norm refuses statistics that are wider than its parameters."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            for buffer in module.buffers(recurse=False):
                buffer.data = cast_floats(dtype, buffer.data)


def healthy_twin(model: nn.Module, dtype: torch.dtype, autocast: bool, jitter: torch.Generator | None) -> nn.Module:
    """Plain PyTorch in the compute dtype, with fp32 sums in its tables.

    `jitter` moves each weight by less than one rounding, which draws another sample of all the rounding errors.
    """
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            continue
        if jitter is not None and parameter.itemsize >= dtype.itemsize:
            noise = torch.rand(parameter.shape, generator=jitter, dtype=torch.float64, device="cpu") - 0.5
            moved = parameter.detach().cpu().double() * (1 + torch.finfo(dtype).eps / 2 * noise)
            parameter.data = moved.to(parameter)
        if not autocast:
            parameter.data = parameter.data.to(dtype)
    if not autocast:
        _cast_running_statistics(model, dtype)
        model.register_forward_pre_hook(lambda _, *inputs: cast_floats(dtype, inputs), with_kwargs=True)
        if any(map(is_table, model.modules())):
            set_embedding_accumulation(model, torch.float32)
    return model
