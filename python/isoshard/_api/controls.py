"""Switches and figures for a whole model. Those for sums and embeddings work on stock FSDP2 and DDP models too."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed import fsdp

from .. import _C
from .._precision import lookups
from .._runtime.model import named_units
from .._runtime.reduction_tree import declare, tree_from
from .._runtime.unit import unit_of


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


@dataclass(frozen=True)
class Stats:
    """One rank's figures for the units of a model."""

    transport: str
    gathers: int  # Since wrapping.
    exchanges: int
    gathered_bytes: int  # Held now.
    # The rest count everything on these ranks, other models too. See include/isoshard/traffic.h.
    rounds: int = 0
    transfers: int = 0
    gather_bytes: int = 0
    exchange_bytes: int = 0
    seconds_waiting: float = 0
    peak_buffer_bytes: int = 0
    control_messages: int = 0
    control_bytes: int = 0
    launches: int = 0  # Of isoshard's own kernels on accelerators, by this process. ATen's operators are not counted.


def stats(model: nn.Module) -> Stats:
    units = list(named_units(model))
    if not units:
        raise ValueError(f"isoshard: stats found no unit in this {type(model).__name__}. Wrap it with isoshard first.")
    each = [unit.core.stats() for unit in units]
    traffic = [engine.traffic() for engine in {group.engine for unit in units for group in unit.groups}]
    return Stats(
        transport=units[0].engine.transport,
        gathers=sum(unit.gathers for unit in each),
        exchanges=sum(unit.exchanges for unit in each),
        gathered_bytes=sum(unit.gathered_bytes for unit in each),
        rounds=sum(engine.rounds for engine in traffic),
        transfers=sum(engine.transfers for engine in traffic),
        gather_bytes=sum(engine.gather_bytes for engine in traffic),
        exchange_bytes=sum(engine.exchange_bytes for engine in traffic),
        seconds_waiting=sum(engine.seconds_waiting for engine in traffic),
        peak_buffer_bytes=sum(engine.peak_buffer_bytes for engine in traffic),
        control_messages=sum(engine.control_messages for engine in traffic),
        control_bytes=sum(engine.control_bytes for engine in traffic),
        launches=_C.count_launches(),
    )
