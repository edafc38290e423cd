"""Fine-tunes a language model from the hub, in full or with LoRA. No rank ever holds the whole model.

    torchrun --nproc-per-node 2 examples/finetune.py --lora
    isoshard export run finetuned --merge

Run the same line again to resume, on any number of ranks. SIGTERM saves and exits. It needs
`pip install transformers peft`, and uses GPUs if there are any.
"""

import argparse
from pathlib import Path

import peft
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import corpus
import isoshard
from decoder import token_losses
from ranks import is_first, say, world_mesh


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file to train on (default: the Python manual)")
    parser.add_argument("--lora", action="store_true", help="train adapters, and leave the model's own weights")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--micro-batches", type=int, default=6, help="samples in a step, on all ranks together")
    parser.add_argument("--checkpoints", default="run", help="a folder or a URL")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    return parser.parse_args()


def build_model(arguments: argparse.Namespace, mesh: DeviceMesh) -> nn.Module:
    """On the meta device it takes no memory. Each rank then reads its own shards."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.model), dtype=torch.float32)
        if arguments.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    # Most CPUs are slow at bf16.
    policy = isoshard.MixedPrecisionPolicy(param_dtype=None if mesh.device_type == "cpu" else torch.bfloat16)
    isoshard.auto_shard(model, mesh=mesh, mp_policy=policy)
    isoshard.set_gradient_reduce_sum(model)
    isoshard.load_pretrained(model, arguments.model)
    return model.train()


def samples_of(arguments: argparse.Namespace) -> Tensor:
    text = " ".join(corpus.read_text(arguments.text).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"])
    if len(tokens) < (least := arguments.micro_batches * (arguments.length + 1)):
        raise SystemExit(f"The text has {len(tokens)} tokens. Give at least {least}.")
    return tokens.unfold(0, arguments.length + 1, arguments.length + 1)


def train(arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
    samples, model = samples_of(arguments), build_model(arguments, mesh)
    sampler = isoshard.MicroBatchSampler(samples, batch_size=1, micro_batches=arguments.micro_batches, mesh=mesh)
    loader: DataLoader = DataLoader(samples, batch_sampler=sampler)  # type: ignore[arg-type]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = isoshard.AdamW(trained, lr=1e-3 if arguments.lora else 5e-5)

    checkpoints = isoshard.Checkpoints(arguments.checkpoints, keep=2, every=arguments.save_every)
    if (state := checkpoints.load_latest(model, optimizer)) is not None:
        sampler.load_state_dict(state)
        say(f"Resuming at step {sampler.next_step} on {mesh.size()} ranks.")

    steps = sampler.steps(loader, until=arguments.steps)
    progress = tqdm(steps, total=arguments.steps, initial=sampler.next_step, unit="step", disable=not is_first())
    for step in progress:
        loss = isoshard.StepLoss(model, [isoshard.loss_weights(tokens[:, 1:]) for tokens in step.batches])
        for index, tokens in step.run(model):
            logits = model(input_ids=tokens[:, :-1].to(mesh.device_type), use_cache=False).logits
            loss.of(index, token_losses(logits, tokens[:, 1:])).backward()
        optimizer.step(max_norm=1.0)
        optimizer.zero_grad()
        progress.set_postfix_str(f"loss {loss.value():.3f}", refresh=False)
        is_last = sampler.next_step == arguments.steps
        checkpoints.save(sampler.next_step, model, optimizer, sampler.state_dict(), force=is_last)
    checkpoints.wait()

    say(str(isoshard.stats(model).units))
    say(f"Step {checkpoints.step} is saved. Next: isoshard export {arguments.checkpoints} finetuned")


if __name__ == "__main__":
    options = parse_arguments()
    with world_mesh() as world:
        train(options, world)
