"""Models to measure, and a timer that is fair to contenders on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.attend, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attend(self.attention_norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


@dataclass(frozen=True)
class Workload:
    width: int
    layers: int
    tokens: int
    vocabulary: int = 2048
    pretrained: str = ""

    def build(self) -> tuple[nn.Module, list[nn.Module]]:
        """The model and its blocks."""
        torch.manual_seed(0)
        if self.pretrained:
            import transformers

            model = transformers.AutoModelForCausalLM.from_pretrained(self.pretrained).train()
            return model, list(model.transformer.h)
        blocks: list[nn.Module] = [Block(self.width) for _ in range(self.layers)]
        ends = nn.Embedding(self.vocabulary, self.width), nn.Linear(self.width, self.vocabulary, bias=False)
        return nn.Sequential(ends[0], *blocks, ends[1]), blocks

    def draw_tokens(self) -> Tensor:
        generator = torch.Generator("cpu").manual_seed(dist.get_rank())
        tokens = torch.randint(self.vocabulary, (self.tokens,), generator=generator, device="cpu")
        return tokens.to(torch.get_default_device(), non_blocking=True)

    def loss(self, model: nn.Module) -> Tensor:
        tokens = self.draw_tokens().view(-1, min(self.tokens, 128))
        logits = model(tokens).logits if self.pretrained else model(tokens)
        return F.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


WORKLOADS = {
    "small layers": Workload(width=128, layers=24, tokens=32, vocabulary=1024),
    "large layers": Workload(width=512, layers=6, tokens=16, vocabulary=4096),
    "compute-bound": Workload(width=256, layers=4, tokens=512),
}
DISTILGPT2 = Workload(width=768, layers=6, tokens=64, vocabulary=50257, pretrained="distilbert/distilgpt2")


def time_in_turns(
    steps: Mapping[str, Callable[[], object]], rounds: int, prepare: Callable[[str], object] = lambda _: None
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
    low, middle, high = statistics.quantiles(times, n=4, method="inclusive")
    digits = 1 if middle < 50 else 0
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def print_row(*cells: str) -> None:
    if dist.get_rank() == 0:
        print("| " + " | ".join(cells) + " |", flush=True)
