"""What a steady step costs one rank as the job grows: control messages, collectives and host time, beside FSDP2's.

OMP_NUM_THREADS=1 python benchmarks/scale.py

Small jobs are real processes over Gloo. Larger ones are simulated: one process is rank 0 of torch's fake back end,
which has no peers, so a step's time is all the host's own. The model is narrow, so that little of that is arithmetic.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.testing._internal.distributed.fake_pg import FakeStore

import contenders
import isoshard
from workloads import Workload, print_row

WORKLOAD = Workload(width=64, layers=16, tokens=8, vocabulary=512)
NAMES = (contenders.OURS_GLOO, contenders.FSDP2)
WARM_UP, ROUNDS = 4, 15


def collectives_in_a_step(contender: contenders.Contender) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        contender.step()
    return sum(event.name.startswith("c10d::") for event in profile.events() or ())


def measure(kind: str) -> None:
    """Host time is the CPU time of the thread that runs the step."""
    made = [contenders.make(name, WORKLOAD, torch.float32) for name in NAMES]
    times: list[list[float]] = [[] for _ in made]
    for _ in range(WARM_UP + ROUNDS):
        for contender, own in zip(made, times, strict=True):
            start = time.thread_time()
            contender.step()
            own.append(1e3 * (time.thread_time() - start))
    before = isoshard.stats(made[0].model)
    collectives = [collectives_in_a_step(contender) for contender in made]
    after = isoshard.stats(made[0].model)
    control = [getattr(after, name) - getattr(before, name) for name in ("rounds", "control_messages", "control_bytes")]
    host = [f"{statistics.median(own[WARM_UP:]):.0f}" for own in times]
    print_row(f"{dist.get_world_size()}, {kind}", *map(str, [*control, *collectives]), *host)
    dist.destroy_process_group()


def run_real_rank(rank: int, ranks: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=ranks)
    measure("real")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", type=int, nargs="*", default=[2, 4])
    parser.add_argument("--simulated", type=int, nargs="*", default=[2, 8, 64, 512])
    arguments = parser.parse_args()
    print("| Ranks | Rounds | Control messages | Control bytes | Collectives | FSDP2's | Host ms | FSDP2's |")
    print("|---" * 8 + "|", flush=True)
    for ranks in arguments.real:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(run_real_rank, (ranks, folder), ranks, start_method="fork")
    for ranks in arguments.simulated:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        measure("simulated")


if __name__ == "__main__":
    main()
