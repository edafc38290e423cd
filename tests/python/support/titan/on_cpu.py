"""What torchtitan needs to run on CPU ranks. Runs on FSDP2 and on isoshard get the same."""

import collections
import functools
import sys
import types

import spmd_types
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.distributed import fsdp
from torchtitan.models.common.attention import attention

import isoshard

_DEVICE_MODULE = types.SimpleNamespace(
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda device: collections.defaultdict(int),
    current_device=lambda: 0,
    **dict.fromkeys(["set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"], lambda *_: None),
)
_OPERATORS = torch.library.Library("aten", "IMPL")
_DEVICE = {"device_type": "cpu", "device_module": _DEVICE_MODULE, "get_local_device": lambda: torch.device("cpu")}


def masked_attention(query, key, value, starts, *_, scale=None, enable_gqa=False, **__):
    """Causal within each packed document."""
    with spmd_types.no_typecheck():
        document = torch.bucketize(torch.arange(len(query)), starts[1:], right=True)
        mask = (document[:, None] == document).tril()
        heads = (tensor.transpose(0, 1) for tensor in (query, key, value))
        output = F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)
    if spmd_types.is_type_checking():
        spmd_types.assert_type_like(output, query)
    return output


def wide_product(left, right, out_dtype):
    return left.to(out_dtype) @ right.to(out_dtype)


def add_wide_product(start, left, right, out_dtype, *, out):
    return out.copy_(start + wide_product(left, right, out_dtype))


def uneven_all_to_all(outputs, inputs, group):
    """Gloo's takes only tensors of one size."""
    received, sent = ([tensor.numel() for tensor in tensors] for tensors in (outputs, inputs))
    flat = inputs[0].new_empty(sum(received))
    dist.all_to_all_single(flat, torch.cat([tensor.flatten() for tensor in inputs]), received, sent, group)
    for output, values in zip(outputs, flat.split(received), strict=True):
        output.copy_(values.view_as(output))


def sum_gradients(fan_in, model, stop_dividing=fsdp.disable_fsdp_gradient_division):
    """Gloo has no scaled sum. A run on isoshard may also ask for a tree, in order to add as FSDP2 does."""
    stop_dividing(model)
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
    if fan_in:
        isoshard.set_reduction_tree(model, fan_in)


def draw_whole(shard, name, *args, **kwargs):
    """On the CPU, stock DTensor gives each shard the same numbers. Both runs must start from the same weights."""
    whole = getattr(torch.empty(shard.shape, dtype=shard.dtype), name)(*args, **kwargs)
    return shard.copy_(distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None))


def install(fan_in, draws_whole):
    for name in ("normal_", "uniform_") if draws_whole else ():
        setattr(DTensor, name, functools.partialmethod(draw_whole, name))
    for module in [module for name, module in sys.modules.items() if name.startswith("torchtitan.")]:
        vars(module).update({name: value for name, value in _DEVICE.items() if name in vars(module)})
    attention.varlen_attn = masked_attention
    _OPERATORS.impl("mm.dtype", wide_product, "CPU")
    _OPERATORS.impl("addmm.dtype_out", add_wide_product, "CPU")
    dist.all_to_all = uneven_all_to_all
    fsdp.disable_fsdp_gradient_division = functools.partial(sum_gradients, fan_in)
