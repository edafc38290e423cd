"""Each rank's peak resident memory in `load_pretrained`, above what it had before, beside `from_pretrained`.

    OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/pretrained.py [MODEL]

The bound is the rank's share of the model plus its largest tensor.
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import isoshard
from workloads import print_row


def peak_mb_of(load: Callable[[], object]) -> float:
    """The most on any rank. Pages of mapped files count."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    idle = status("VmRSS")
    load()
    peak = torch.tensor(status("VmHWM") - idle)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item() / 1e6


def main(name: str) -> None:
    def empty_model() -> Any:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
        return isoshard.auto_shard(model)

    model = empty_model()
    sizes = [parameter.numel() * parameter.element_size() / 1e6 for parameter in model.parameters()]
    ours = peak_mb_of(lambda: isoshard.load_pretrained(model, name))
    whole = peak_mb_of(lambda: isoshard.auto_shard(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)))
    ranks = dist.get_world_size()
    print_row("Ranks", "Model, MB", "Bound", "load_pretrained", "from_pretrained, then wrapping")
    print_row(str(ranks), *(f"{mb:.0f}" for mb in (sum(sizes), sum(sizes) / ranks + max(sizes), ours, whole)))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(next(iter(sys.argv[1:]), "HuggingFaceTB/SmolLM2-135M-Instruct"))
    dist.destroy_process_group()
