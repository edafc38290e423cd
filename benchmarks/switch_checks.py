"""The share of a step that goes into the switch's hooks: its checks, its seeding and its dealing of batches.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/switch_checks.py
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

import isoshard
from isoshard._switch import forwards, fp16, steps
from isoshard._torch import patching
from isoshard._training import seeds
from workloads import WORKLOADS, Workload, print_row, summary

STEPS, WARM_UP = 31, 3
PATCHES = ("backward", "__next__", "_next_index", "fetch")
HOOKS = {
    forwards.Forwards: ("before_forward", "after_forward", "note_inputs"),
    fp16.Fp16: ("before_forward",),
    steps._Steps: ("before_step", "after_step"),
}
SEEDING = {seeds: ("seed_all", "derive"), seeds.States: ("restore",)}
# Seconds in each call of this step. The seeding is a part of the hooks.
spent: list[float] = []
seeding: list[float] = []


def timed(function: Callable[..., Any], log: list[float] = spent) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        log.append(time.perf_counter() - start)
        return result

    return call


def timing_patches(wrapping: Callable[..., Any]) -> Callable[..., Any]:
    """A patch of the switch's is timed without the function of torch's that it goes round."""

    def wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
        torchs = [0.0]

        @functools.wraps(original)
        def inner(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = original(*args, **kwargs)
            torchs[0] = time.perf_counter() - start
            return result

        def outer(*args: Any, **kwargs: Any) -> Any:
            result = timed(replacement)(*args, **kwargs)
            spent[-1] -= torchs[0]
            return result

        return wrapping(inner, outer) if original.__name__ in PATCHES else wrapping(original, replacement)

    return wrap


def measure(workload: Workload, accumulation: int) -> list[tuple[float, float, float]]:
    """Milliseconds for each step: all of it, its checks and its seeding."""
    isoshard.reproducible()
    model, blocks = workload.build()
    for module in [*blocks, model]:
        isoshard.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    count = (WARM_UP + STEPS) * accumulation * dist.get_world_size()
    data: Any = torch.randint(workload.vocabulary, (count, workload.tokens))
    batches = iter(DataLoader(data, sampler=DistributedSampler(data)))
    times = []
    for _ in range(WARM_UP + STEPS):
        spent.clear()
        seeding.clear()
        start = time.perf_counter()
        for _ in range(accumulation):
            tokens = next(batches).view(-1, min(workload.tokens, 128))
            (F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()) / accumulation).backward()
        optimizer.step()
        optimizer.zero_grad()
        whole, calls = time.perf_counter() - start, torch.tensor(spent + seeding)
        dist.all_reduce(calls, dist.ReduceOp.MIN)
        hooks, seeds_part = (1e3 * part.sum().item() for part in calls.split([len(spent), len(seeding)]))
        times.append((1e3 * whole, hooks - seeds_part, seeds_part))
    return times[WARM_UP:]


def main() -> None:
    owners: list[tuple[Any, list[float]]] = [(HOOKS, spent), (SEEDING, seeding)]
    for table, log in owners:
        for owner, name in ((owner, name) for owner, names in table.items() for name in names):
            setattr(owner, name, timed(getattr(owner, name), log))
    patching.wrapping = timing_patches(patching.wrapping)  # type: ignore[assignment]
    dist.init_process_group("gloo")
    print_row("Workload", "Micro-batches a rank", "Step", "Checks", "Seeding", "The checks' share", "Both")
    for name, workload in WORKLOADS.items():
        for accumulation in (1, 4):
            times = measure(workload, accumulation)
            shares = [(checks / whole, (checks + rest) / whole) for whole, checks, rest in times]
            figures = [summary(list(each)) for each in zip(*times, strict=True)]
            figures += [f"{statistics.median(each):.2%}" for each in zip(*shares, strict=True)]
            print_row(name, str(accumulation), *figures)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
