"""Milliseconds for a training step, beside stock FSDP2 and DDP, all with stock fused AdamW.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/step.py
"""

import argparse
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from workloads import WORKLOADS, Workload, print_row, summary, time_in_turns


def make_step(contender: str, workload: Workload, dtype: torch.dtype) -> Callable[[], None]:
    layers, tokens = workload.build(), workload.batch()
    model: nn.Module = layers
    if contender == "DDP":
        model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    else:
        library = fsdp if contender == "FSDP2" else isoshard
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*list(layers)[1:-1], layers]:
            library.fully_shard(module, mesh=mesh, mp_policy=library.MixedPrecisionPolicy(dtype, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=contender == "DDP" and dtype == torch.bfloat16):
            logits = model(tokens)
        nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    contenders = ["isoshard", "FSDP2", "DDP"]
    print_row("Workload", *contenders, "isoshard / FSDP2", "isoshard / DDP")
    for name, workload in WORKLOADS.items():
        steps = {contender: make_step(contender, workload, getattr(torch, arguments.dtype)) for contender in contenders}
        times = time_in_turns(dict(steps), arguments.rounds)
        ours, *peers = map(statistics.median, times.values())
        print_row(name, *map(summary, times.values()), *(f"{ours / peer:.2f}" for peer in peers))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
