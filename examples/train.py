"""Trains a language model in bf16 with fp32 master weights. The result is the same on any number of ranks.

torchrun --nproc-per-node 4 examples/train.py --checkpoint run --stop-after 50
torchrun --nproc-per-node 3 examples/train.py --checkpoint run --resume
torchrun --nproc-per-node 4 --max-restarts 3 -m isoshard run examples/train.py --checkpoint run --resume
"""

import argparse
import time
from pathlib import Path

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader
from tqdm import tqdm

import corpus
import isoshard
from decoder import Decoder, continue_text, token_losses
from ranks import is_first, say, weights_hash, world_mesh

CONTEXT = 48


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file to train on (default: the Python manual)")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--strategy", choices=["shard", "replicate"], default="shard")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, now and then and at the end")
    parser.add_argument("--save-every", type=int, default=25, metavar="STEPS")
    parser.add_argument("--resume", action="store_true", help="go on from --checkpoint, if a save has finished there")
    parser.add_argument("--stop-after", type=int, help="stop early, after this many of the steps")
    arguments = parser.parse_args()
    if arguments.resume and arguments.checkpoint is None:
        parser.error("--resume needs --checkpoint")
    if min(arguments.steps, arguments.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    if arguments.checkpoint and not arguments.resume and holds_checkpoint(arguments.checkpoint):
        parser.error(f"{arguments.checkpoint} holds an earlier run. Pass --resume, or give another folder")
    return arguments


def holds_checkpoint(folder: Path) -> bool:
    """A damaged one counts, so that the run does not start again over it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:  # Such as a link to a volume that is not mounted.
        raise SystemExit(f"Checkpoints cannot be kept in {folder}: {error}") from None
    return any((folder / name).exists() for name in (".metadata", "isoshard-manifest.json"))


def build_model(strategy: str, mesh: DeviceMesh) -> Decoder:
    torch.manual_seed(0)
    model = Decoder(width=48, layers=2, context=CONTEXT, dropout=0.05)
    wrap = isoshard.fully_shard if strategy == "shard" else isoshard.replicate
    policy = isoshard.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in [*model.blocks, model]:
        wrap(module, mesh=mesh, mp_policy=policy)
    isoshard.set_gradient_reduce_sum(model)
    return model


def train(arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
    samples = corpus.passages(corpus.read_text(arguments.text), CONTEXT)
    sampler = isoshard.MicroBatchSampler(samples, batch_size=3, micro_batches=8, mesh=mesh)
    loader: DataLoader = DataLoader(samples, batch_sampler=sampler, collate_fn=corpus.pad)  # type: ignore[arg-type]
    model = build_model(arguments.strategy, mesh)
    optimizer = isoshard.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 10, 1.05 - n / arguments.steps))
    # A restarted job has the same command line as the first, which had nothing to resume from.
    if arguments.resume and not holds_checkpoint(arguments.checkpoint):
        say(f"There is no checkpoint in {arguments.checkpoint} yet, so this run starts from the beginning.")
    elif arguments.resume:
        extra = isoshard.load(arguments.checkpoint, model, optimizer)
        sampler.load_state_dict(extra["sampler"])
        schedule.load_state_dict(extra["schedule"])
        say(f"Resuming at step {sampler.next_step} on {mesh.size()} ranks.")

    end = min(arguments.steps, arguments.steps if arguments.stop_after is None else arguments.stop_after)
    progress = tqdm(total=end, initial=sampler.next_step, unit="step", mininterval=1, disable=not is_first())
    losses, tokens, start = [], 0.0, time.perf_counter()
    for step in sampler.steps(loader, until=end):
        loss = isoshard.StepLoss(model, [isoshard.loss_weights(labels) for _, labels in step.batches])
        for index, (inputs, labels) in step.run(model):
            loss.of(index, token_losses(model(inputs.to(mesh.device_type)), labels)).backward()
        isoshard.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        losses.append(loss.value())
        tokens += loss.total_weight
        speed = tokens / (time.perf_counter() - start)
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
        progress.update()
        if arguments.checkpoint and (sampler.next_step % arguments.save_every == 0 or sampler.next_step == end):
            extra = {"sampler": sampler.state_dict(), "schedule": schedule.state_dict()}
            isoshard.save(arguments.checkpoint, model, optimizer, extra)
    progress.close()

    if losses:
        say(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}, at {speed:,.0f} tokens/s on {mesh.device_type}")
    say(f"Sample: {continue_text(model, samples[0][:4], 150)}")
    say(f"Weights: {weights_hash(model)}")


if __name__ == "__main__":
    options = parse_arguments()
    with world_mesh() as world:
        train(options, world)
