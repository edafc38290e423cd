"""Trains a language model in a loop of its own. It resumes by itself, and any number of ranks gives the same weights.

torchrun --nproc-per-node 3 examples/loop.py run
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

import corpus
import isoshard
from decoder import Decoder, continue_text, token_losses
from ranks import say, weights_hash, world_mesh

CONTEXT, MICRO_BATCHES, BATCH_SIZE, STEPS = 48, 8, 3, 200


def train(folder: Path, text: Path | None, steps: int, after_step: Callable[[int], None] = lambda _: None) -> None:
    samples = corpus.passages(corpus.read_text(text), CONTEXT)
    with world_mesh() as mesh:
        isoshard.reproducible()
        model = Decoder(width=48, layers=2, context=CONTEXT, dropout=0.05)
        for module in [*model.blocks, model]:
            isoshard.fully_shard(module, mesh=mesh, mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16))
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
        checkpoints = isoshard.Checkpoints(folder, every=1000)
        checkpoints.load_latest(model, optimizer)

        for number in range((checkpoints.step or 0) + 1, steps + 1):
            for _ in (step := isoshard.micro_batches(model, MICRO_BATCHES)):
                inputs, labels = corpus.pad([samples[index] for index in torch.randint(len(samples), (BATCH_SIZE,))])
                losses = token_losses(model(inputs.to(mesh.device_type)), labels)
                loss = losses.sum() / int((labels != corpus.IGNORED).sum()) / MICRO_BATCHES
                loss.backward()
                step.add_loss(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = 1e-2 * min(number / 10, 1.05 - number / steps)
            optimizer.step()
            optimizer.zero_grad()
            if number == 1 or number % max(1, steps // 5) == 0:
                say(f"Step {number}: loss {step.total_loss():.3f}, ranks: {mesh.size()}")
            checkpoints.save(number, model, optimizer, force=number == steps)
            after_step(number)
        checkpoints.wait()
        say(f"Sample: {continue_text(model, samples[0][:4], 100)}")
        say(f"Weights: {weights_hash(model)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--text", type=Path, help="a text file to train on (default: the Python manual)")
    parser.add_argument("--steps", type=int, default=STEPS)
    train(**vars(parser.parse_args()))
