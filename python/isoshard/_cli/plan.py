"""`isoshard plan`: builds a Hugging Face model without memory, and asks the engine what each strategy would take."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _C
from .._api.auto import units_of
from .._precision.lookups import is_table

MOST_LAYERS = 4096
LARGEST_CONFIGURATION = 16 << 20


@dataclass(frozen=True)
class Strategy:
    """In bytes, for rank 0. See include/isoshard/plan.h."""

    strategy: str
    stored: int
    gathered: int
    gather_bytes: int
    exchange_bytes: int


@dataclass(frozen=True)
class Plan:
    model: str
    parameters: int
    units: int
    ranks: int
    shards: int  # Under HSDP.
    strategies: list[Strategy]

    def __str__(self) -> str:
        lines = [
            f"{self.model}: {self.parameters:,} parameters in {self.units} units, on {self.ranks:,} ranks.",
            "For the rank with the largest shards, with AdamW, and without activations:",
            "",
            f"{'Strategy':22}{'Stored':>12}{'Gathered':>12}{'Gathers send':>15}{'Gradients send':>17}",
        ]
        for row in self.strategies:
            name = f"hsdp ({self.ranks // self.shards} x {self.shards})" if row.strategy == "hsdp" else row.strategy
            sizes = zip((row.stored, row.gathered, row.gather_bytes, row.exchange_bytes), (12, 12, 15, 17), strict=True)
            lines.append(f"{name:22}" + "".join(_size(count).rjust(width) for count, width in sizes))
        return "\n".join([*lines, "", "What is sent is for each micro-batch."])


def _size(count: int) -> str:
    power = min(4, int(math.log(max(count, 1), 1024)))
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def plan_for(model: nn.Module, ranks: int, shards: int | None, stored: torch.dtype, compute: torch.dtype) -> Plan:
    """As `auto_shard` would wrap the model."""
    tables = {parameter for module in model.modules() if is_table(module) for parameter in module.parameters()}
    units = [list(nn.ModuleList(blocks).parameters()) for blocks in units_of(model)]
    taken = {parameter for unit in units for parameter in unit}
    units.append([parameter for parameter in model.parameters() if parameter not in taken])
    described = [[_C.PlannedParameter(p.shape, stored, compute, p in tables) for p in unit] for unit in units]
    shards = shards or math.gcd(ranks, 8)
    strategies = [Strategy(*row) for row in _C.plan(described, ranks, shards)]
    count = sum(parameter.numel() for unit in units for parameter in unit)
    return Plan(type(model).__name__, count, len(units), ranks, shards, strategies)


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
        options = _read(path) if path.is_file() else transformers.PretrainedConfig.get_config_dict(source)[0]
        _require_modest(options)
        if "model_type" not in options:
            raise ValueError("it has no model_type")
        config = transformers.AutoConfig.for_model(**options)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        with torch.device("meta"):
            model_class: Any = next(filter(None, named), None) or causal.get(type(config), None)
            return model_class(config) if model_class else transformers.AutoModel.from_config(config)
    except Exception as error:  # Each model checks its configuration in its own way.
        reason = (str(error).strip() or repr(error)).splitlines()[0][:300].rstrip(".")
        raise RuntimeError(f"cannot build a model from {source}: {reason}. Give a Hugging Face config.json.") from error


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_CONFIGURATION:
        raise ValueError(f"it is larger than {LARGEST_CONFIGURATION >> 20} MiB")
    return dict(json.loads(path.read_bytes()))


def _require_modest(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, dict):
            _require_modest(value)
        elif name.endswith(("layers", "n_layer")) and isinstance(value, int) and value > MOST_LAYERS:
            raise ValueError(f"{name} is {value}, and the limit is {MOST_LAYERS}")
