"""A step between two hosts on a slow link, beside FSDP2's, and the bytes that cross beside those that `plan` gives.

    OMP_NUM_THREADS=1 python benchmarks/between_hosts.py

The hosts are network namespaces of this machine, so it needs root and iproute2. FSDP2 runs on Gloo, and synchronises
gradients only in a step's last backward, which is its cheapest way.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from isoshard._tools.cli.plan import plan_for
from workloads import Workload, print_row, summary, time_in_turns

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
from hosts import LINK, two_hosts  # type: ignore[import-not-found]

HOSTS = 2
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
    """By a host: the mean of the link's two directions, packets' headers and all."""

    def count() -> float:
        dist.barrier()
        total = sum(
            int(Path("/sys/class/net", LINK, "statistics", name).read_text()) for name in ("tx_bytes", "rx_bytes")
        )
        dist.barrier()
        return total / 2

    before = count()
    step()
    return count() - before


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


def run_rank(rank: int, arguments: argparse.Namespace) -> None:
    ranks = HOSTS * arguments.ranks_per_host
    dist.init_process_group("gloo", init_method=Path(arguments.store).as_uri(), rank=rank, world_size=ranks)
    if arguments.rounds > 0:
        sizes = "Bytes an element", "Planned", "FSDP2's"
        print_row("Strategy", "Micro-batches a rank", "Tree", *sizes, "Step, ms", "FSDP2's", "Ratio")
        print_row(*["---"] * 9)
    for case in CASES:
        measure(case, arguments.rounds)
    dist.barrier()
    dist.destroy_process_group()


def run_host(arguments: argparse.Namespace) -> bool:
    """Returns whether a rank failed. The ranks fork, so that torch is in memory once."""
    if arguments.rounds > 0:
        limit = ["tbf", "rate", f"{arguments.megabits}mbit", "burst", "256kb", "latency", "400ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", LINK, "root", *limit], check=True)
    first, context = arguments.host * arguments.ranks_per_host, multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=run_rank, args=(first + place, arguments)) for place in range(arguments.ranks_per_host)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return any(rank.exitcode for rank in ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabits", type=int, default=200, help="a second, in each direction (200)")
    parser.add_argument("--ranks-per-host", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="0 only counts isoshard's bytes, as lines of JSON")
    parser.add_argument("--host", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.host is not None:
        sys.exit(run_host(arguments))
    with tempfile.TemporaryDirectory() as folder, two_hosts() as prefixes:
        command = ["timeout", "900", sys.executable, *sys.argv, f"--store={folder}/store"]
        hosts = [subprocess.Popen([*prefix, *command, f"--host={host}"]) for host, prefix in enumerate(prefixes)]
        sys.exit(any([host.wait() for host in hosts]))


if __name__ == "__main__":
    main()
