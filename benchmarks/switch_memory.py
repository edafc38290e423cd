"""One rank's peak memory under the switch, beside FSDP2 that reduces in every backward.

    OMP_NUM_THREADS=1 python benchmarks/switch_memory.py

It runs on the tests' simulated accelerator, which `make cpp-tests` builds, as rank 0 of torch's fake back end. The peak
is that of the bytes allocated in a second step, with full sharding, bf16 compute and AdamW.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import devices
import isoshard

LAYERS, ROWS, WIDTH = 16, 1024, 128  # Every rank has a row of each layer.
# Ranks, and micro-batches for each.
JOBS = [(1, 4), (1, 32), (8, 1), (8, 4), (1024, 1), (1024, 2)]


class Layer(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)[:, :WIDTH].clone()


def peak_mib(is_switched: bool, ranks: int, turns: int) -> float:
    os.environ["ISOSHARD_SHRINK"] = "1000"  # Otherwise such small units would be gathered eight at a time.
    devices.take(devices.SIMULATED)
    devices.join_fake_ranks(devices.SIMULATED, ranks)
    if is_switched:
        isoshard.reproducible()
    model = torch.nn.Sequential(*(Layer(WIDTH, ROWS, bias=False) for _ in range(LAYERS)))
    mesh, policy = (
        init_device_mesh(devices.SIMULATED, (ranks,)),
        fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    for module in [*model, model]:
        (isoshard if is_switched else fsdp).fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer, simulator = torch.optim.AdamW(model.parameters(), 1e-5, foreach=False), devices.load_simulator()
    for _ in range(2):
        simulator.take_report()
        for k in isoshard.micro_batches(model, ranks * turns) if is_switched else range(turns):
            model(torch.full((1, WIDTH), float(k))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return float(simulator.take_report().peak_bytes) / 2**20


def measure(is_switched: bool, ranks: int, turns: int) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(peak_mib, is_switched, ranks, turns).result()


def main() -> None:
    print("| Ranks | Micro-batches a rank | The switch, MiB | FSDP2's | Ratio |")
    for ranks, turns in JOBS:
        ours, stock = (measure(is_switched, ranks, turns) for is_switched in (True, False))
        print(f"| {ranks:,} | {turns} | {ours:.1f} | {stock:.1f} | {ours / stock:.2f} |", flush=True)


if __name__ == "__main__":
    main()
