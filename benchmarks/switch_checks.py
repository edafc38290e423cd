"""The share of a step that goes into the switch's hooks: its checks, its seeding and its dealing of batches.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/switch_checks.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

import isoshard
from isoshard._switch import clock, steps
from workloads import WORKLOADS, Workload, print_row, summary

STEPS, WARM_UP = 31, 3
HOOKS = {
    clock.Clock: ("before_forward", "after_forward", "note_inputs", "before_backward", "after_backward"),
    steps._Steps: ("before_step", "after_step"),
}
spent: list[float] = []  # In each call of this step.


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        spent.append(time.perf_counter() - start)
        return result

    return call


def measure(workload: Workload, accumulation: int) -> list[tuple[float, float]]:
    """Milliseconds for each step: all of it, and its hooks."""
    isoshard.reproducible()
    model, blocks = workload.build()
    for module in [*blocks, model]:
        isoshard.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    count = (WARM_UP + STEPS) * accumulation * dist.get_world_size()
    data: Any = torch.randint(workload.vocabulary, (count, workload.tokens))
    # The loader's own work counts too, which is one small copy.
    fetch = timed(iter(DataLoader(data, sampler=DistributedSampler(data))).__next__)
    times = []
    for _ in range(WARM_UP + STEPS):
        spent.clear()
        start = time.perf_counter()
        for _ in range(accumulation):
            tokens = fetch().view(-1, min(workload.tokens, 128))
            (F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()) / accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()
        whole, calls = time.perf_counter() - start, torch.tensor(spent)
        dist.all_reduce(calls, dist.ReduceOp.MIN)
        times.append((1e3 * whole, 1e3 * calls.sum().item()))
    return times[WARM_UP:]


def main() -> None:
    for kind, names in HOOKS.items():
        for name in names:
            setattr(kind, name, timed(getattr(kind, name)))
    dist.init_process_group("gloo")
    print_row("Workload", "Micro-batches a rank", "Step", "Hooks", "Share")
    for name, workload in WORKLOADS.items():
        for accumulation in (1, 4):
            times = measure(workload, accumulation)
            share = statistics.median(hooks / whole for whole, hooks in times)
            print_row(
                name, str(accumulation), *(summary(list(each)) for each in zip(*times, strict=True)), f"{share:.1%}"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
