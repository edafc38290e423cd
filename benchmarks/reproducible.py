"""What `isoshard.reproducible()` costs: a step's time with the switch, over the same script's without it.

    OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/reproducible.py

The switch holds for a whole process. So each rank forks in two, and the two jobs take turns.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import isoshard
from workloads import WORKLOADS, Workload, print_row, summary

ROUNDS, WARM_UP = 31, 3
# The dtype in which parameters are stored, and each rank's micro-batches in a step.
SETTINGS = {"no accumulation": (torch.float32, 1), "4 under no_sync": (torch.float32, 4), "bf16": (torch.bfloat16, 1)}


def step_of(workload: Workload, stored: torch.dtype, accumulation: int) -> Callable[[], None]:
    model, blocks = workload.build()
    model.to(stored)
    for module in [*blocks, model]:
        isoshard.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        for index in range(accumulation):
            model.set_requires_gradient_sync(index == accumulation - 1)  # type: ignore[operator]
            (workload.loss(model) / accumulation).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def serve(pipe: Connection, is_on: bool) -> None:
    """It is first told where the ranks meet. Then it times a step for each request: a new case, or `None`."""
    folder = pipe.recv()
    if is_on:
        isoshard.reproducible()
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", (Path(folder) / str(is_on)).as_uri(), **place)  # type: ignore[arg-type]
    while True:
        if case := pipe.recv():
            step = step_of(*case)
        dist.barrier()
        start = time.perf_counter()
        step()
        dist.barrier()
        pipe.send(1e3 * (time.perf_counter() - start))


def ask(pipe: Connection, case: object = None) -> float:
    pipe.send(case)
    return pipe.recv()


def main() -> None:
    processes = multiprocessing.get_context("fork")
    pipes = [processes.Pipe() for _ in range(2)]
    with tempfile.TemporaryDirectory() as own_folder:
        jobs = [processes.Process(target=serve, args=(pipes[i][1], bool(i)), daemon=True) for i in range(2)]
        for job in jobs:
            job.start()
        dist.init_process_group("gloo")
        dist.broadcast_object_list(folder := [own_folder])
        off, on = (ours for ours, _ in pipes)
        off.send(folder[0])
        on.send(folder[0])
        print_row("Workload", "Setting", "Off", "On", "On over off")
        for name, workload in WORKLOADS.items():
            for setting, options in SETTINGS.items():
                cases = [(workload, *options)] + [None] * (WARM_UP + ROUNDS // options[1])
                pairs = [(ask(off, case), ask(on, case)) for case in cases][WARM_UP:]
                low, middle, high = statistics.quantiles([with_it / without for without, with_it in pairs], n=4)
                times = (summary(list(each)) for each in zip(*pairs, strict=True))
                print_row(name, setting, *times, f"{middle:.2f} ({low:.2f}-{high:.2f})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
