"""A bf16 step of a Llama with 1.2B parameters, with clipping and AdamW, beside FSDP2's.

    torchrun --nproc-per-node 8 benchmarks/llama.py
    python benchmarks/llama.py --fake-ranks 8

With fake ranks one GPU does one rank's casting, packing and folding, and nothing travels. On the simulator the model is
tiny, and the times mean nothing. It exits 1 if the contenders' first losses differ. On a GPU it also does if a step is
slower than FSDP2's on the same operators, or takes more memory.
"""

import argparse
import gc
import math
import os
import statistics
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.utils.deterministic
import transformers
from torch import Tensor, nn
from torch.distributed import fsdp

import contenders
import devices
import isoshard
from workloads import Workload, print_row, summary, time_in_turns

SWITCH = "isoshard, the switch"
USUAL, DETERMINISTIC = "usual", "deterministic"


@dataclass(frozen=True)
class Llama(Workload):
    def build(self) -> tuple[nn.Module, list[nn.Module]]:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=4 * self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.width // 64,
            num_key_value_heads=max(1, self.width // 256),
            tie_word_embeddings=True,
        )
        model = transformers.LlamaForCausalLM(config)
        return model, list(model.model.layers)

    def loss(self, model: nn.Module) -> Tensor:
        tokens = self.draw_tokens().view(2, -1)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@dataclass(frozen=True)
class Result:
    milliseconds: dict[str, list[float]]  # By the kind of operators.
    peak_bytes: int  # 0 on the simulator.
    first_loss: float


def measure(name: str, workload: Workload, rounds: int) -> Result:
    """One contender at a time, since a GPU has no room for all."""
    on_gpu = torch.get_default_device().type == "cuda"
    gc.collect()
    if name == SWITCH:
        isoshard.reproducible()
    contender = contenders.make(contenders.OURS if name == SWITCH else name, workload, torch.bfloat16, max_norm=1.0)
    if name == contenders.FSDP2 and dist.get_backend() == "fake":
        # Nothing fills its reduced gradients, and NaN would spread to the weights.
        for module in contender.model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.set_all_reduce_hook(lambda reduced: reduced.zero_())  # type: ignore[arg-type]
    first_loss = contender.step().item()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    steps = dict.fromkeys([DETERMINISTIC] if name == SWITCH else [DETERMINISTIC, USUAL], contender.step)
    times = time_in_turns(steps, rounds, lambda kind: torch.use_deterministic_algorithms(kind == DETERMINISTIC))
    if not math.isfinite(contender.step().item()):
        raise SystemExit(f"The loss under {name} is no longer finite, so its times mean nothing.")
    return Result(times, torch.cuda.max_memory_allocated() if on_gpu else 0, first_loss)


def report(results: dict[str, Result]) -> bool:
    """Whether every step is as fast and as small as FSDP2's."""
    stock, ratios = results[contenders.FSDP2], []
    print_row("Contender", "Operators", "Milliseconds", "Over FSDP2's", "Peak GiB", "First loss")
    print_row(*["---"] * 6)
    for kind in (USUAL, DETERMINISTIC):
        for name, result in results.items():
            if times := result.milliseconds.get(kind):
                ratios.append(statistics.median(times) / statistics.median(stock.milliseconds[kind]))
                figures = f"{ratios[-1]:.2f}", f"{result.peak_bytes / 2**30:.2f}", f"{result.first_loss:.4f}"
                print_row(name, kind, summary(times), *figures)
    return max(ratios) <= 1 and all(result.peak_bytes <= stock.peak_bytes for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", devices.SIMULATED], default="cuda")
    parser.add_argument("--fake-ranks", type=int)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    # As the switch sets them.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    devices.take(arguments.device)
    if arguments.fake_ranks:
        devices.join_fake_ranks(arguments.device, arguments.fake_ranks)
    else:
        devices.join_launched_ranks(arguments.device)
    is_real = arguments.device == "cuda"
    workload = Llama(2048, arguments.layers, 4096, arguments.vocabulary) if is_real else Llama(64, 2, 16, 128)
    names = (contenders.FSDP2, contenders.OURS, contenders.OURS_ADAMW, SWITCH)  # The switch has no off.
    results = {name: measure(name, workload, arguments.rounds) for name in names}
    is_no_worse = report(results)
    dist.destroy_process_group()
    if len({result.first_loss for result in results.values()}) > 1:
        raise SystemExit("The contenders did not compute with the same values.")
    if is_real and not is_no_worse:
        raise SystemExit("A step is slower than FSDP2's, or takes more memory.")


if __name__ == "__main__":
    main()
