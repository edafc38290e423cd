"""Milliseconds for a training step, beside the floor and stock FSDP2 and DDP, and the bytes that each sends.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/step.py
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import contenders
import isoshard
from workloads import DISTILGPT2, WORKLOADS, print_row, summary, time_in_turns

ALL_WORKLOADS = WORKLOADS | {"distilgpt2": DISTILGPT2}


def loopback_bytes() -> int:
    dist.barrier()
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.split(":")[1].split()[0])


def traffic_of(name: str, contender: contenders.Contender) -> dict[str, int]:
    """For one step of one rank. FSDP2's gradient bytes are what it hands to its reduce-scatter for other ranks."""
    is_ours, ranks = name.startswith("isoshard"), dist.get_world_size()
    before = loopback_bytes(), isoshard.stats(contender.model).exchange_bytes if is_ours else 0
    contender.step()
    traffic = {"socket_bytes": (loopback_bytes() - before[0]) // ranks}
    if is_ours:
        traffic["gradient_bytes"] = isoshard.stats(contender.model).exchange_bytes - before[1]
    elif name == contenders.FSDP2:
        traffic["gradient_bytes"] = 4 * sum(p.numel() for p in contender.model.parameters()) * (ranks - 1) // ranks
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--workloads", nargs="+", choices=list(ALL_WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=contenders.CONTENDERS, default=contenders.CONTENDERS)
    parser.add_argument("--json", type=Path, help="a file to append the results to, one on each line")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
        arguments.contenders = [name for name in arguments.contenders if name != contenders.OURS_GLOO]
    dist.init_process_group("gloo" if arguments.device == "cpu" else "nccl")
    print_row("Workload", *arguments.contenders)
    for workload in arguments.workloads:
        dtype = getattr(torch, arguments.dtype)
        made = {name: contenders.make(name, ALL_WORKLOADS[workload], dtype) for name in arguments.contenders}
        times = time_in_turns({name: contender.step for name, contender in made.items()}, arguments.rounds)
        print_row(workload, *map(summary, times.values()))
        for name in made if arguments.json else ():
            result = {"workload": workload, "dtype": arguments.dtype, "contender": name, "ms": times[name]}
            result |= traffic_of(name, made[name])
            if dist.get_rank() == 0:
                with arguments.json.open("a") as file:
                    print(json.dumps(result), file=file)
        del made
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
