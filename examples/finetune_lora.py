"""Fine-tunes GPT-2 with PEFT's LoRA. Each block is one unit with a frozen bf16 base, fp32 adapters and bf16 norms.

    torchrun --nproc-per-node 2 examples/finetune_lora.py --output adapter

Stock FSDP2 refuses this mix. It needs `pip install transformers peft`, and downloads the model.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import corpus
import isoshard
from decoder import token_losses
from ranks import is_first, say, whole, world_mesh


def add_adapters(base: Any) -> Any:
    """PEFT makes the adapters fp32. It trains copies of the norms, and saves them with the adapters."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_1", "ln_2"]
    )
    return peft.get_peft_model(base, config)


def shard(model: Any, mesh: DeviceMesh) -> None:
    for module in [*model.get_base_model().transformer.h, model]:
        isoshard.fully_shard(module, mesh=mesh)  # With no policy, each parameter computes in its stored dtype.
    isoshard.set_gradient_reduce_sum(model)


def losses_of(model: nn.Module, tokens: Tensor) -> Tensor:
    tokens = tokens.to(next(model.parameters()).device)
    return token_losses(model(input_ids=tokens[:, :-1], use_cache=False).logits, tokens[:, 1:])


def train(model: nn.Module, samples: Tensor, steps: int, mesh: DeviceMesh) -> None:
    sampler = isoshard.MicroBatchSampler(samples, batch_size=1, micro_batches=2, mesh=mesh)
    loader: DataLoader = DataLoader(samples, batch_sampler=sampler)  # type: ignore[arg-type]
    optimizer = isoshard.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    model.train()
    progress = tqdm(sampler.steps(loader, until=steps), total=steps, unit="step", disable=not is_first())
    for step in progress:
        loss = isoshard.StepLoss(model, [isoshard.loss_weights(tokens[:, 1:]) for tokens in step.batches])
        for index, tokens in step.run(model):
            loss.of(index, losses_of(model, tokens)).backward()
        isoshard.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix_str(f"loss {loss.value():.3f}", refresh=False)


@torch.no_grad()
def evaluate(model: nn.Module, samples: Tensor) -> float:
    model.eval()
    return losses_of(model, samples).mean().item()


def save_adapter(model: Any, folder: Path) -> None:
    """Only the trainable parameters are gathered."""
    state = model.state_dict()
    state |= {name: whole(state[name]).cpu() for name, parameter in model.named_parameters() if parameter.requires_grad}
    if is_first():
        model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)


def main(arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
    def load_base() -> Any:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)

    text = " ".join(corpus.read_text(arguments.text).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"])
    if len(tokens) < 4 * (arguments.length + 1):
        raise SystemExit(f"The text has {len(tokens)} tokens. Give at least {4 * (arguments.length + 1)}.")
    samples = tokens.unfold(0, arguments.length + 1, arguments.length + 1)
    is_held_out = torch.arange(len(samples)) % max(2, math.ceil(len(samples) / 8)) == 0

    model = add_adapters(load_base())
    shard(model, mesh)
    before = evaluate(model, samples[is_held_out])
    train(model, samples[~is_held_out], arguments.steps, mesh)
    say(f"Held-out loss: {before:.4f} -> {evaluate(model, samples[is_held_out]):.4f}")

    save_adapter(model, arguments.output)
    if is_first():
        stock = peft.PeftModel.from_pretrained(load_base(), arguments.output).to(mesh.device_type)
        say(f"Saved to {arguments.output}. Loaded in stock PEFT: {evaluate(stock, samples[is_held_out]):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file to train on (default: the Python manual)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=32, help="tokens in a sample")
    parser.add_argument("--output", type=Path, default=Path("adapter"))
    options = parser.parse_args()
    with world_mesh() as world:
        main(options, world)
