"""Milliseconds for a step of isoshard's Muon, and of torch's on stock FSDP2's shards.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/muon.py
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from workloads import WORKLOADS, Workload, print_row, summary, time_in_turns

# Muon multiplies in bf16, and without instructions for that a whole model takes minutes a step.
BLOCKS = 2


def step_of(workload: Workload, fully_shard: Callable[..., Any], muon: Callable[..., Any]) -> Callable[[], object]:
    (model, blocks), mesh = workload.build(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    workload.loss(model).backward()
    return muon([p for block in blocks[:BLOCKS] for p in block.parameters() if p.ndim == 2], lr=1e-5).step


def main() -> None:
    dist.init_process_group("gloo")
    print_row("Workload", "isoshard", "torch's on FSDP2", "Ratio")
    for name, workload in WORKLOADS.items():
        steps = {
            "isoshard": step_of(workload, isoshard.fully_shard, isoshard.Muon),
            "torch": step_of(workload, fsdp.fully_shard, torch.optim.Muon),
        }
        times = time_in_turns(steps, rounds=3)
        ours, torchs = map(statistics.median, times.values())
        print_row(name, *map(summary, times.values()), f"{ours / torchs:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
