"""A step between two hosts on a slow link, beside FSDP2's, and the bytes that cross beside those that `plan` gives.

    OMP_NUM_THREADS=1 python benchmarks/between_hosts.py

The hosts are network namespaces of this machine, so it needs root and iproute2. FSDP2 runs on Gloo, and synchronises
gradients only in a step's last backward, which is its cheapest way.
"""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import isoshard
import slow_link
from isoshard._tools.cli.plan import plan_for
from slow_link import HOSTS
from workloads import Workload, print_row, summary, time_in_turns

WORKLOAD = Workload(width=256, layers=3, tokens=8, vocabulary=8)


@dataclass(frozen=True)
class Case:
    strategy: str  # As `plan` names it.
    turns: int  # Micro-batches for each rank.
    has_tree: bool = True


CASES = [
    Case("full", 1),
    Case("full", 1, False),
    Case("full", 4),
    Case("hsdp", 1),
    Case("hsdp", 1, False),
    Case("hsdp", 4),
]


def fan_in_for(case: Case) -> tuple[int, ...]:
    """The one that `plan` recommends."""
    per_host = dist.get_world_size() // HOSTS
    return () if not case.has_tree else (per_host,) if case.turns == 1 else (per_host, case.turns)


def wrapped_by(library: Any, case: Case) -> Any:
    ranks, (model, blocks) = dist.get_world_size(), WORKLOAD.build()
    shape = (HOSTS, ranks // HOSTS) if case.strategy == "hsdp" else (ranks,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in [*blocks, model]:
        library.fully_shard(module, mesh=mesh, mp_policy=library.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def our_step(case: Case) -> Callable[[], None]:
    model, samples = wrapped_by(isoshard, case), list(range(case.turns * dist.get_world_size()))
    isoshard.set_reduction_tree(model, fan_in_for(case))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    sampler = isoshard.MicroBatchSampler(samples, 1, len(samples), fan_in=fan_in_for(case))
    steps = sampler.steps(torch.utils.data.DataLoader(samples, batch_sampler=sampler), until=1 << 30)  # type: ignore[arg-type]

    def step() -> None:
        for _ in next(steps).run(model):
            WORKLOAD.loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def stock_step(case: Case) -> Callable[[], None]:
    model = wrapped_by(fsdp, case)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        for turn in range(case.turns):
            model.set_requires_gradient_sync(turn == case.turns - 1)
            WORKLOAD.loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bytes_sent_in(step: Callable[[], None]) -> float:
    before = slow_link.bytes_sent()
    step()
    return slow_link.bytes_sent() - before


def planned_bytes(case: Case) -> int:
    ranks = dist.get_world_size()
    job: dict[str, Any] = {
        "ranks_per_host": ranks // HOSTS,
        "micro_batches": case.turns * ranks,
        "fan_in": fan_in_for(case),
        "is_on_gpus": False,
    }
    plan = plan_for(WORKLOAD.build()[0], ranks, None, torch.float32, torch.bfloat16, **job)
    return next(row.between_hosts for row in plan.strategies if row.strategy == case.strategy)


def measure(case: Case, rounds: int) -> None:
    ours, elements = our_step(case), sum(parameter.numel() for parameter in WORKLOAD.build()[0].parameters())
    if rounds == 0:
        ours()
        sent = bytes_sent_in(ours)
        if dist.get_rank() == 0:
            print(json.dumps({"case": str(case), "sent": sent, "planned": planned_bytes(case)}), flush=True)
        return
    stock = stock_step(case)
    times = time_in_turns({"ours": ours, "stock": stock}, rounds)
    sizes = bytes_sent_in(ours), planned_bytes(case), bytes_sent_in(stock)
    ratio = statistics.median(times["ours"]) / statistics.median(times["stock"])
    cells = [f"{size / elements:.2f}" for size in sizes]
    print_row(
        case.strategy, str(case.turns), str(fan_in_for(case)), *cells, *map(summary, times.values()), f"{ratio:.2f}"
    )


def run_rank(rounds: int) -> None:
    if rounds > 0:
        sizes = "Bytes an element", "Planned", "FSDP2's"
        print_row("Strategy", "Micro-batches a rank", "Tree", *sizes, "Step, ms", "FSDP2's", "Ratio")
        print_row(*["---"] * 9)
    for case in CASES:
        measure(case, rounds)


if __name__ == "__main__":
    parser = slow_link.parser(__doc__, ranks_per_host=4)
    parser.add_argument("--rounds", type=int, default=3, help="0 only counts isoshard's bytes, as lines of JSON")
    arguments = parser.parse_args()
    arguments.megabits *= arguments.rounds > 0
    slow_link.enter_host(arguments).run(run_rank, arguments.rounds)
