"""What a ledger costs: a step's time with one, over the same model's without.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/ledger.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import isoshard
from workloads import WORKLOADS, Workload, print_row, summary

ROUNDS, STEPS = 40, 4


def measure(workload: Workload, folder: Path) -> dict[bool, list[float]]:
    model, blocks = workload.build()
    for module in [*blocks, model]:
        isoshard.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def time_steps() -> float:
        """A ledger's first step, which sets it up, is left out."""
        times = []
        for _ in range(1 + STEPS):
            start = time.perf_counter()
            workload.loss(model).backward()
            isoshard.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            times.append(1e3 * (time.perf_counter() - start))
        return statistics.median(times[1:])

    times: dict[bool, list[float]] = {False: [], True: []}
    for number in range(ROUNDS):
        times[False].append(time_steps())
        with isoshard.Ledger(folder / str(number), model):
            times[True].append(time_steps())
    return times


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print_row("Workload", "Without", "With", "Median ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("compute-bound", "small layers"):
            without, with_one = measure(WORKLOADS[name], Path(scratch, name)).values()
            ratio = statistics.median(b / a for a, b in zip(without, with_one, strict=True))
            print_row(name, summary(without), summary(with_one), f"{ratio:.3f}")
    dist.destroy_process_group()
