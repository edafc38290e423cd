"""Switches for a whole model. Those for sums and embeddings work on stock FSDP2 and DDP models too."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed import fsdp

from ..precision import lookups
from ..runtime.model import named_units
from ..runtime.reduction_tree import declare, tree_from
from ..runtime.unit import unit_of


def stock_fsdp_modules(model: nn.Module) -> list[fsdp.FSDPModule]:
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule) and unit_of(module) is None]


def set_gradient_reduce_sum(model: nn.Module) -> None:
    """Makes every unit at or under `model` sum its gradients over ranks, where the default is their mean."""
    units, stock = named_units(model), stock_fsdp_modules(model)
    if not units and not stock:
        raise ValueError(
            f"isoshard: set_gradient_reduce_sum found no unit in this {type(model).__name__}. "
            "Call it after fully_shard or replicate. DistributedDataParallel always averages: use replicate."
        )
    for unit in units:
        unit.configure(divide_factor=1.0)
    for module in stock:
        module.set_gradient_divide_factor(1.0)
        # The factor alone selects NCCL's PreMulSum, which has returned zeros for bf16.
        module.set_force_sum_reduction_for_comms(True)


def set_reduction_tree(model: nn.Module, fan_in: Sequence[int]) -> None:
    """Declares the order in which a step's micro-batches are added up, for every unit at or under `model`.

    For `(a, b)`, each a consecutive gradients are added from the left, then each b of those sums, and then whatever
    remains. `()` is the default, a plain left fold. Any number of ranks gives the tree's bits, and a branch that lies
    within a host crosses to the others as one sum. Call it between steps, with the same tree on every rank.
    """
    tree, units = tree_from(fan_in), named_units(model)
    if not units or stock_fsdp_modules(model):
        raise ValueError(
            f"isoshard: only isoshard's own units can follow a reduction tree, and this {type(model).__name__} has "
            f"{'stock FSDP2 units too' if units else 'none'}. Call it after isoshard's fully_shard or replicate."
        )
    declare(units, tree)


def set_embedding_accumulation(model: nn.Module, dtype: torch.dtype) -> None:
    """Chooses the dtype in which each embedding table under `model` sums the gradients of its lookups.

    `torch.float32` is isoshard's default, and what DDP does under autocast. `torch.bfloat16` is what FSDP2 does with
    bf16 parameters. The forward's values and dtype do not change.
    """
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"isoshard: embeddings cannot accumulate in {dtype!r}. Use torch.float32 or torch.bfloat16.")
    units, tables = named_units(model), [module for module in model.modules() if lookups.is_table(module)]
    if not units and not tables:
        raise ValueError(
            f"isoshard: set_embedding_accumulation found no nn.Embedding or nn.EmbeddingBag in this "
            f"{type(model).__name__}. Pass the model that contains the tables."
        )
    for unit in units:
        unit.configure(widen_lookups=dtype == torch.float32)
    for table in tables:
        lookups.intercept(table).dtype = dtype
