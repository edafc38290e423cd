"""Models to measure, and a timer that is fair to contenders on a noisy machine."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    width: int
    layers: int
    tokens: int

    def build(self) -> nn.Sequential:
        torch.manual_seed(0)
        layers = [
            nn.TransformerEncoderLayer(self.width, 4, 4 * self.width, dropout=0, batch_first=True, bias=False)
            for _ in range(self.layers)
        ]
        return nn.Sequential(nn.Embedding(2048, self.width), *layers, nn.Linear(self.width, 2048, bias=False))

    def batch(self) -> Tensor:
        tokens = torch.randint(2048, (self.tokens,), generator=torch.Generator().manual_seed(dist.get_rank()))
        return tokens.view(-1, min(self.tokens, 128))


WORKLOADS = {
    "small layers": Workload(width=128, layers=24, tokens=32),
    "large layers": Workload(width=512, layers=6, tokens=16),
    "compute-bound": Workload(width=256, layers=4, tokens=512),
}


def time_in_turns(
    steps: dict[str, Callable[[], object]], rounds: int, prepare: Callable[[str], object] = lambda _: None
) -> dict[str, list[float]]:
    """Milliseconds for each round after two of warm-up. Contenders take turns, so that noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 2):
        for name, step in steps.items():
            prepare(name)
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: values[2:] for name, values in times.items()}


def summary(times: list[float]) -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(times, n=4)
    return f"{middle:.1f} ({low:.1f}-{high:.1f})"


def print_row(*cells: str) -> None:
    if dist.get_rank() == 0:
        print("| " + " | ".join(cells) + " |", flush=True)
