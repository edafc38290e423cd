"""The versions, devices and settings that a run's bits can depend on."""

import os
import platform
import sys
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..._switch.clock import running_clock
from ..._wrap.runtime.reduction_tree import fan_in_of
from ..._wrap.runtime.unit import Unit
from .. import hardware

_PACKAGES = ("isoshard", "transformers", "accelerate", "lightning", "peft", "torchao", "triton", "flash_attn")
_VARIABLES = ("ISOSHARD_REDUCTION", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")

# Under the contract, these change no bit.
HARMLESS = ("ranks", "transport", "strategy")


def describe(roots: list[Unit], optimizers: Iterable[Optimizer]) -> dict[str, str]:
    units, clock, device = [unit for root in roots for unit in root.model.units], running_clock(), roots[0].device
    facts: dict[str, object] = {"torch": torch.__version__, "Python": platform.python_version()}
    facts |= {name: getattr(sys.modules[name], "__version__", "?") for name in _PACKAGES if name in sys.modules}
    facts |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    facts |= hardware.facts_of(device)
    facts |= {
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic operators": torch.are_deterministic_algorithms_enabled(),
        "fp32 matrix products": torch.backends.cuda.matmul.fp32_precision,
        "reproducible mode": "off" if clock is None else f"seed {clock.run.seed}",
        "ranks": ranks_in_job(),
        "transport": roots[0].engine.transport,
        "strategy": _each("replicate" if unit.placing.is_replicated else "shard" for unit in units),
        "reduction tree": _each(map(fan_in_of, units)),
        "divisor": _each(unit.core.behaviour().divide_factor or "the ranks" for unit in units),
        "stored dtypes": _each(entry.stored.dtype for unit in units for entry in unit.entries),
        "compute dtypes": _each(unit.compute_dtype_of(entry) for unit in units for entry in unit.entries),
        "reduce dtypes": _each(unit.policy.reduce_dtype for unit in units),
        "optimizer": _each(map(_optimizer, optimizers)),
    }
    return {name: str(value) for name, value in facts.items()}


def ranks_in_job() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _each(values: Iterable[object]) -> str:
    return ", ".join(sorted({str(value).removeprefix("torch.") for value in values}))


def _optimizer(optimizer: Optimizer) -> str:
    options = {k: v for k, v in optimizer.defaults.items() if v and isinstance(v, int | float | tuple) and k != "lr"}
    package = type(optimizer).__module__.partition(".")[0]
    return f"{package}'s {type(optimizer).__name__}({', '.join(f'{k}={v}' for k, v in sorted(options.items()))})"
