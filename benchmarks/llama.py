"""A bf16 step of a Llama with 1.2B parameters, with clipping and AdamW, beside FSDP2's.

    torchrun --nproc-per-node 8 benchmarks/llama.py
    python benchmarks/llama.py --fake-ranks 8

With fake ranks one GPU does one rank's casting, packing and folding, and nothing travels. On the simulator the model is
tiny, and the times mean nothing. On a GPU it exits 1 if the step is slower than FSDP2's, or takes more memory.
"""

import argparse
import statistics
from dataclasses import dataclass

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import contenders
import devices
from workloads import Workload, print_row, summary, time_in_turns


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


FULL = Llama(width=2048, layers=16, tokens=4096, vocabulary=128256)
TINY = Llama(width=64, layers=2, tokens=16, vocabulary=128)


def make_and_weigh(name: str, workload: Workload) -> tuple[contenders.Contender, int]:
    """The contender, and the bytes that it has allocated at the peak of a step. They are 0 on the simulator."""
    on_gpu = torch.get_default_device().type == "cuda"
    others_bytes = torch.cuda.memory_allocated() if on_gpu else 0
    contender = contenders.make(name, workload, torch.bfloat16, max_norm=1.0)
    contender.step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    contender.step()
    return contender, torch.cuda.max_memory_allocated() - others_bytes if on_gpu else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", devices.SIMULATED], default="cuda")
    parser.add_argument("--fake-ranks", type=int)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    devices.take(arguments.device)
    if arguments.fake_ranks:
        devices.join_fake_ranks(arguments.device, arguments.fake_ranks)
    else:
        devices.join_launched_ranks(arguments.device)
    workload = FULL if arguments.device == "cuda" else TINY
    made = {name: make_and_weigh(name, workload) for name in (contenders.OURS_ADAMW, contenders.FSDP2)}
    times = time_in_turns({name: contender.step for name, (contender, _) in made.items()}, arguments.rounds)
    print_row("Contender", "Milliseconds", "Peak GiB")
    print_row("---", "---", "---")
    for name, (_, peak_bytes) in made.items():
        print_row(name, summary(times[name]), f"{peak_bytes / 2**30:.2f}")
    dist.destroy_process_group()
    ours, stock = ((statistics.median(times[name]), made[name][1]) for name in made)
    if arguments.device == "cuda" and (ours[0] > stock[0] or ours[1] > stock[1]):
        raise SystemExit("The step is slower than FSDP2's, or takes more memory.")


if __name__ == "__main__":
    main()
