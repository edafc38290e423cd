"""What snapshots cost at the default interval, with each rank as a host of its own.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 benchmarks/snapshots.py

A share of 1% cannot be told from noise in a run. So this times a few steps with a snapshot and without one, in turns,
and sets the difference against the interval that the default chooses.
"""

import functools
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import isoshard
from isoshard._checkpoints import snapshots
from workloads import WORKLOADS, Workload, print_row, summary, time_in_turns

STEPS = 2


def measure(name: str, workload: Workload, folder: Path) -> None:
    model, blocks = workload.build()
    for module in [*blocks, model]:
        isoshard.fully_shard(module)
    optimizer = isoshard.AdamW(model.parameters())
    keeper = snapshots.begin(name)
    assert keeper is not None
    keeper.start_at(None)
    numbers, intervals = iter(range(1, 10**6)), []

    def train(takes_one: bool) -> None:
        if takes_one:
            keeper.after_step(next(numbers), [model], [optimizer], lambda: ({}, None))
            intervals.append(keeper.default_interval)
        for _ in range(STEPS):
            workload.loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        keeper.settle()

    without, with_one = time_in_turns(
        {str(each): functools.partial(train, each) for each in (False, True)}, 30
    ).values()
    costs, interval = [b - a for a, b in zip(without, with_one, strict=True)], statistics.median(intervals[2:])
    state = 3 * sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    times = summary([each / STEPS for each in without]), summary(costs), f"{interval:.1f}"
    share = statistics.median(costs) / 1e3 / interval
    print_row(name, *times, f"{share:.2%}", f"{state / 2**20:.0f}", f"{stored / 2**20:.0f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    print_row("Workload", "Step", "A snapshot's cost", "Interval, s", "Share", "State, MiB", "In a host's folder, MiB")
    for name in ("compute-bound", "large layers"):
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as own,
            snapshots.keeping(snapshots.Job(own, 1, name, [], None)),
        ):
            measure(name, WORKLOADS[name], Path(own))
    dist.destroy_process_group()
