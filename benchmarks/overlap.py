"""One call of `replicate` beside DDP, on a link that takes about as long to carry the gradients as they take to make.

OMP_NUM_THREADS=1 python benchmarks/overlap.py
"""

import functools
import statistics

import torch
import torch.distributed as dist
from torch import nn

import isoshard
import slow_link
from workloads import Workload, print_row, summary, time_in_turns

WORKLOAD = Workload(width=384, layers=6, tokens=768, vocabulary=1024)


def step(model: nn.Module) -> None:
    WORKLOAD.loss(model).backward()
    model.zero_grad()


def run_rank() -> None:
    plain, ours, stock = (WORKLOAD.build()[0] for _ in range(3))
    models = {"Computing alone": plain, "`replicate(model)`": isoshard.replicate(ours)}
    models["DDP"] = nn.parallel.DistributedDataParallel(stock, gradient_as_bucket_view=True)
    gradients = torch.zeros(sum(parameter.numel() for parameter in plain.parameters()))
    steps = {"Sending alone": functools.partial(dist.all_reduce, gradients)}
    times = time_in_turns(steps | {name: functools.partial(step, model) for name, model in models.items()}, rounds=5)
    print_row(*times, "Ratio")
    ratio = statistics.median(times["`replicate(model)`"]) / statistics.median(times["DDP"])
    print_row(*map(summary, times.values()), f"{ratio:.2f}")


if __name__ == "__main__":
    slow_link.enter_host(slow_link.parser(__doc__, ranks_per_host=1, megabits=400).parse_args()).run(run_rank)
