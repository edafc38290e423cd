"""What a steady step launches on an accelerator, and its peak of allocated bytes, beside FSDP2's.

OMP_NUM_THREADS=1 python benchmarks/launches.py

It runs on the tests' simulated accelerator, which `make cpp-tests` builds. Real ranks are processes over Gloo. With
fake ones, one process is rank 0 of torch's fake back end. A launch is one of isoshard's kernels, a collective, or an
outermost ATen operator that touches the device's memory. A `foreach` operator counts once, however many kernels CUDA
would need for it. It exits 1 if a target is missed.
"""

import argparse
import gc
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import contenders
import devices
import isoshard
from workloads import Workload, print_row

MOST_FOR_A_UNIT, MOST_TO_UPDATE = 12, 6
SHALLOW, DEEP = (Workload(width=256, layers=layers, tokens=8, vocabulary=512) for layers in (4, 8))
WARM_UP = 3


@dataclass(frozen=True)
class Counts:
    for_a_unit: float
    to_update: int
    to_update_in_two_calls: int
    peak_bytes: int


def touches_memory(event: Any) -> bool:
    """The simulator runs an operator by copying its tensors to the CPU and back."""
    return event.name.startswith("aten::_copy_from") or any(map(touches_memory, event.cpu_children))


def launches_among(events: Iterable[Any]) -> Iterator[str]:
    for event in events:
        is_operator = event.name.startswith("aten::") and touches_memory(event)
        yield from [event.name] if is_operator or is_collective(event.name) else launches_among(event.cpu_children)


def is_collective(name: str) -> bool:
    return name.startswith("c10d::")


def count_among(events: Iterable[Any]) -> int:
    """A fake collective writes nothing, so isoshard zeroes its output. The two count as the collective."""
    names = list(launches_among(sorted(events, key=lambda event: event.time_range.start)))
    stand_ins = sum(is_collective(first) and second == "aten::zero_" for first, second in itertools.pairwise(names))
    return len(names) - (stand_ins if dist.get_backend() == "fake" else 0)


def launches_in(action: Callable[[], object], any_wrapped_model: nn.Module) -> int:
    before = isoshard.stats(any_wrapped_model).launches
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    operators = count_among(event for event in profile.events() or () if event.cpu_parent is None)
    return operators + isoshard.stats(any_wrapped_model).launches - before


def launches_for_a_layer(name: str, counter: nn.Module) -> float:
    """In a forward and a backward."""

    def launches_with(workload: Workload) -> int:
        contender = contenders.make(name, workload, torch.bfloat16)
        for _ in range(WARM_UP):
            contender.step()
        return launches_in(lambda: workload.loss(contender.model).backward(), counter)

    return (launches_with(DEEP) - launches_with(SHALLOW)) / (DEEP.layers - SHALLOW.layers)


def measure(name: str, computing: float, counter: nn.Module) -> Counts:
    for_a_unit = launches_for_a_layer(name, counter) - computing
    gc.collect()
    simulator = devices.load_simulator()
    simulator.take_report()
    others_bytes = simulator.take_report().peak_bytes
    contender = contenders.make(name, DEEP, torch.bfloat16, max_norm=1.0)
    for _ in range(WARM_UP + 1):
        simulator.take_report()
        contender.step()
    peak_bytes = simulator.take_report().peak_bytes - others_bytes

    def launches_to(update: Callable[[], object]) -> int:
        DEEP.loss(contender.model).backward()
        return launches_in(update, counter)

    clip = torch.nn.utils.clip_grad_norm_ if name == contenders.FSDP2 else isoshard.clip_grad_norm_
    optimizer, parameters = contender.optimizer, list(contender.model.parameters())
    in_two_calls = launches_to(lambda: (clip(parameters, 1.0), optimizer.step()))
    in_one = in_two_calls if name == contenders.FSDP2 else launches_to(lambda: optimizer.step(max_norm=1.0))
    return Counts(for_a_unit, in_one, in_two_calls, peak_bytes)


def meets_targets(kind: str) -> bool:
    counter = isoshard.fully_shard(nn.Linear(1, 1))
    computing = launches_for_a_layer(contenders.FLOOR, counter)
    ours, stock = (measure(name, computing, counter) for name in (contenders.OURS_ADAMW, contenders.FSDP2))
    figures = [ours.for_a_unit, stock.for_a_unit, ours.to_update, ours.to_update_in_two_calls, stock.to_update]
    print_row(
        f"{dist.get_world_size()}, {kind}",
        *(f"{figure:g}" for figure in figures),
        f"{ours.peak_bytes / stock.peak_bytes:.2f}",
    )
    dist.destroy_process_group()
    is_few = ours.for_a_unit <= MOST_FOR_A_UNIT and max(ours.to_update, ours.to_update_in_two_calls) <= MOST_TO_UPDATE
    return is_few and ours.peak_bytes <= stock.peak_bytes


def run_real_rank(rank: int, ranks: int, folder: str) -> None:
    devices.take(devices.SIMULATED)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    where = Path(folder, "store").as_uri()
    dist.init_process_group(f"{devices.SIMULATED}:gloo", init_method=where, rank=rank, world_size=ranks)
    if not meets_targets("real"):
        raise SystemExit("A target is missed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", type=int, nargs="*", default=[2])
    parser.add_argument("--fake", type=int, nargs="*", default=[2, 8, 64])
    arguments = parser.parse_args()
    print(
        "| Ranks | For a unit | FSDP2's | `step(max_norm=)` | Clip, then `step` | Stock's | Peak bytes over FSDP2's |"
    )
    print("|---" * 7 + "|", flush=True)
    for ranks in arguments.real:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(run_real_rank, (ranks, folder), ranks, start_method="fork")
    devices.take(devices.SIMULATED)
    verdicts = []
    for ranks in arguments.fake:
        devices.join_fake_ranks(devices.SIMULATED, ranks)
        verdicts.append(meets_targets("fake"))
    if not all(verdicts):
        raise SystemExit("A target is missed.")


if __name__ == "__main__":
    main()
