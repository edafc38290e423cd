"""Milliseconds to clip and step: isoshard's, beside stock clipping and stock fused AdamW on the same sharded model.

    OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/optimizer.py

The gradients are always over the limit, so all of them really scale them.
"""

import statistics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from workloads import WORKLOADS, Workload, print_row, summary, time_in_turns


def measure(workload: Workload) -> dict[str, list[float]]:
    (model, blocks), mesh = workload.build(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*blocks, model]:
        isoshard.fully_shard(module, mesh=mesh)
    parameters = list(model.parameters())
    ours, stock = isoshard.AdamW(parameters, lr=1e-5), torch.optim.AdamW(parameters, lr=1e-5, fused=True)

    def fresh_gradients(_: str) -> None:
        model.zero_grad()
        (1000 * workload.loss(model)).backward()

    steps = {
        "step(max_norm=1)": lambda: ours.step(max_norm=1.0),
        "clip_grad_norm_, then step": lambda: (isoshard.clip_grad_norm_(parameters, 1.0), ours.step()),
        "stock": lambda: (torch.nn.utils.clip_grad_norm_(parameters, 1.0), stock.step()),
    }
    return time_in_turns(dict(steps), rounds=11, prepare=fresh_gradients)


def main() -> None:
    dist.init_process_group("gloo")
    print_row("Workload", "step(max_norm=1)", "clip_grad_norm_, then step", "stock", "times as fast")
    for name, workload in WORKLOADS.items():
        times = measure(workload)
        *ours, stock = map(statistics.median, times.values())
        print_row(name, *map(summary, times.values()), " and ".join(f"{stock / time:.2f}" for time in ours))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
