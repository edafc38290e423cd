"""`isoshard plan`: builds a Hugging Face model without memory, and asks the engine what each strategy would take."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import _C
from ..._wrap.api.auto import units_of
from ..._wrap.precision.lookups import is_table
from ..._wrap.runtime.reduction_tree import DEFAULT_FAN_IN, tree_from
from ..pretrained import skeletons

MOST_PARAMETERS = 1 << 48  # The engine counts bytes in 63 bits.
LARGEST_CONFIGURATION = 16 << 20


@dataclass(frozen=True)
class Strategy:
    """In bytes. See include/isoshard/plan.h."""

    strategy: str
    stored: int
    gathered: int
    gather_bytes: int
    exchange_bytes: int
    buffers: int
    hidden_sums: int
    connections: int
    total: int
    within_host: int
    between_hosts: int
    ring_between_hosts: int
    hops: int

    @staticmethod
    def of(plan: _C.Plan) -> "Strategy":
        return Strategy(*(getattr(plan, field.name) for field in fields(Strategy)))


@dataclass(frozen=True)
class Recommendation:
    mesh: tuple[int, ...]  # Its shape.
    fan_in: tuple[int, ...]
    plan: Strategy
    fits: bool


@dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    units: int
    ranks: int
    shards: int  # Under HSDP.
    strategies: list[Strategy]
    ranks_per_host: int
    micro_batches: int
    fan_in: tuple[int, ...]
    device_memory: int
    recommendation: Recommendation
    warnings: list[str]

    def __str__(self) -> str:
        device = f"Of {_size(self.device_memory)}"
        memory = [["Strategy", "Stored", "Gathered", "Buffers", "Hidden sums", "NCCL", "Total", device]]
        traffic = [["Strategy", "Within it", "To others", "Rings would", "Hops"]]
        for row in self.strategies:
            name = f"hsdp ({self.ranks // self.shards} x {self.shards})" if row.strategy == "hsdp" else row.strategy
            held = row.stored, row.gathered, row.buffers, row.hidden_sums, row.connections, row.total
            sent = row.within_host, row.between_hosts, row.ring_between_hosts
            memory.append([name, *map(_size, held), f"{row.total / self.device_memory:.0%}"])
            traffic.append([name, *map(_size, sent), str(row.hops)])
        best, warnings = self.recommendation, "".join(f"Warning: {warning}\n" for warning in self.warnings)
        tree = "the switch's default" if self.fan_in == DEFAULT_FAN_IN else self.fan_in
        its_tree = "that tree" if best.fan_in == DEFAULT_FAN_IN else f"fan_in={best.fan_in}"
        return (
            f"{self.model}: {self.parameters:,} parameters in {self.units} units, on {self.ranks:,} ranks, "
            f"{self.ranks_per_host} to a host.\n"
            f"A step has {self.micro_batches:,} micro-batches, and the reduction tree is {tree}.\n\n"
            f"Memory of the rank with the largest shards, with AdamW, and without activations:\n{_table(memory)}\n\n"
            f"What a host sends in a step, and the hops from a gradient to .grad:\n{_table(traffic)}\n\n"
            f"{warnings}Recommended: a mesh of shape {best.mesh} with {its_tree}. It takes "
            f"{_size(best.plan.total)} a rank, and a host sends {_size(best.plan.between_hosts)} to others."
        )


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"{name:20}" + "".join(cell.rjust(13) for cell in cells) for name, *cells in rows)


def _size(count: int) -> str:
    power = min(4, int(math.log(max(count, 1), 1024)))
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def plan_for(
    model: nn.Module,
    ranks: int,
    shards: int | None,
    stored: torch.dtype,
    compute: torch.dtype,
    *,
    ranks_per_host: int | None = None,
    micro_batches: int | None = None,
    fan_in: Sequence[int] | None = None,
    is_reproducible: bool = False,
    device_memory: int = 80 << 30,
    is_on_gpus: bool = True,
) -> Plan:
    """As `auto_shard` would wrap the model."""
    tables = {parameter for module in model.modules() if is_table(module) for parameter in module.parameters()}
    units = [list(nn.ModuleList(blocks).parameters()) for blocks in units_of(model)]
    taken = {parameter for unit in units for parameter in unit}
    units.append([parameter for parameter in model.parameters() if parameter not in taken])
    described = [[_C.PlannedParameter(p.shape, stored, compute, p in tables, True) for p in unit] for unit in units]
    ranks_per_host = min(ranks, ranks_per_host or math.gcd(ranks, 8))
    shards, micro_batches = shards or ranks_per_host, micro_batches or ranks
    if fan_in is None:
        fan_in = DEFAULT_FAN_IN if is_reproducible else ()
    job = _C.PlannedJob(ranks, ranks_per_host, shards, tree_from(fan_in), micro_batches, is_on_gpus, is_reproducible)
    strategies = list(map(Strategy.of, _C.plan(described, job)))
    best = _C.recommend(described, job, device_memory)
    mesh = (ranks,) if best.job.shards == ranks else (ranks // best.job.shards, best.job.shards)
    recommendation = Recommendation(mesh, best.job.tree.fan_in, Strategy.of(best.plan), best.fits)
    warnings = _C.warnings_about(described, job)
    if too_large := [row.strategy for row in strategies if row.total > device_memory]:
        warnings.append(f"These do not fit in {_size(device_memory)}: {', '.join(too_large)}.")
    if not best.fits:
        warnings.append(
            "No mesh leaves a quarter of the device for activations. Wrap smaller units, or use more ranks."
        )
    return Plan(
        model=type(model).__name__,
        parameters=sum(parameter.numel() for unit in units for parameter in unit),
        units=len(units),
        ranks=ranks,
        shards=shards,
        strategies=strategies,
        ranks_per_host=ranks_per_host,
        micro_batches=micro_batches,
        fan_in=tuple(fan_in),
        device_memory=device_memory,
        recommendation=recommendation,
        warnings=warnings,
    )


def model_for(source: str) -> nn.Module:
    """From a `config.json`, its folder, or a model's name on the hub."""
    try:
        import transformers
    except ImportError as error:
        raise RuntimeError("plan builds the model with transformers. Run `pip install transformers`.") from error
    path = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if path.suffix == ".json" and not path.is_file():
        raise RuntimeError(f"there is no file {path}. Give a config.json, its folder, or a model's name on the hub.")
    try:
        if path.is_file() and path.stat().st_size > LARGEST_CONFIGURATION:
            raise ValueError(f"it is larger than {LARGEST_CONFIGURATION >> 20} MiB")
        on_hub = transformers.PretrainedConfig.get_config_dict
        options = dict(json.loads(path.read_bytes())) if path.is_file() else on_hub(source)[0]
        skeletons.require_modest(options)  # Before the seconds that importing the model's class takes.
        if "model_type" not in options:
            raise ValueError("it has no model_type")
        kind = skeletons.class_for(options) or _usual_class(transformers, options["model_type"])
        model: nn.Module = skeletons.build(kind, options)
        if (count := sum(parameter.numel() for parameter in model.parameters())) > MOST_PARAMETERS:
            raise ValueError(f"it has {count:,} parameters, and the limit is {MOST_PARAMETERS:,}")
        return model
    except Exception as error:  # Each model checks its configuration in its own way.
        reason = (str(error).strip() or repr(error)).splitlines()[0][:300].rstrip(".")
        raise RuntimeError(f"cannot build a model from {source}: {reason}. Give a Hugging Face config.json.") from error


def _usual_class(transformers: Any, model_type: str) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no model_type {model_type!r}")
    config = transformers.CONFIG_MAPPING[model_type]
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config, None) or transformers.MODEL_MAPPING.get(config, None)
    if kind is None:
        raise ValueError("it names no architecture that transformers has")
    return kind[0] if isinstance(kind, tuple) else kind
