"""What each candidate for the switch's default tree sends and holds, from `plan`. Nothing is timed.

    python benchmarks/trees.py

A cell has two figures: the bytes between hosts under HSDP, over the least possible, and then the hidden sums under full
sharding, in copies of a rank's gradients.
"""

import torch

from isoshard._tools.cli.plan import plan_for
from workloads import Workload

TREES = {"Left fold": (), "Twos": (2,) * 16, "Fours": (4,) * 10, "Eights": (8,) * 7}
# Ranks, and micro-batches for each.
JOBS = [
    (1, 32),
    (8, 1),
    (8, 4),
    (16, 4),
    (24, 3),
    (64, 2),
    (64, 8),
    (96, 12),
    (1000, 3),
    (1024, 1),
    (1024, 4),
    (1024, 32),
]


def main() -> None:
    with torch.device("meta"):
        model = Workload(width=8192, layers=2, tokens=1, vocabulary=8192).build()[0]
    print("| " + " | ".join(["Ranks", "Micro-batches a rank", *TREES]) + " |")
    for ranks, turns in JOBS:
        cells = []
        for fan_in in TREES.values():
            job = {"micro_batches": ranks * turns, "fan_in": fan_in, "is_reproducible": True}
            plan = plan_for(model, ranks, None, torch.float32, torch.bfloat16, **job)  # type: ignore[arg-type]
            rows, hosts = {row.strategy: row for row in plan.strategies}, ranks // plan.ranks_per_host
            least = 8 * (hosts - 1) / hosts * plan.parameters
            sent = f"{rows['hsdp'].between_hosts / least:.1f}" if hosts > 1 else "-"
            cells.append(f"{sent}, {rows['full'].hidden_sums / (rows['full'].stored / 4):.0f}")
        print("| " + " | ".join([f"{ranks:,}", str(turns), *cells]) + " |")


if __name__ == "__main__":
    main()
