"""Trains a mixture of experts, with an fp32 router in bf16 blocks and auxiliary losses from global statistics.

torchrun --nproc-per-node 2 examples/train_moe.py
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

import corpus
import isoshard
from decoder import Decoder, feed_forward, token_losses
from ranks import say, world_mesh

CONTEXT, EXPERTS, CHOSEN = 32, 12, 2


class Mixture(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.experts = nn.ModuleList(feed_forward(width) for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        self.logits = self.router(tokens)
        gates, self.choices = self.logits.softmax(-1).topk(CHOSEN)
        output = torch.zeros_like(tokens)
        # An expert that gets no token on this rank does not run here. It still gets the other ranks' gradients.
        for expert in self.choices.unique().tolist():
            rows, places = torch.where(self.choices == expert)
            output.index_add_(0, rows, self.experts[expert](tokens[rows]) * gates[rows, places, None])
        return output.view_as(x)


def train(arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
    samples = corpus.passages(corpus.read_text(arguments.text), CONTEXT)
    sampler = isoshard.MicroBatchSampler(samples, batch_size=2, micro_batches=4, mesh=mesh)
    loader: DataLoader = DataLoader(samples, batch_sampler=sampler, collate_fn=corpus.pad)  # type: ignore[arg-type]
    torch.manual_seed(0)
    model = Decoder(width=32, layers=2, context=CONTEXT, make_mlp=Mixture)
    mixtures = [module for module in model.modules() if isinstance(module, Mixture)]
    policy = isoshard.MixedPrecisionPolicy(param_dtype=torch.bfloat16, overrides={"*router.weight": torch.float32})
    for module in [*model.blocks, model]:
        isoshard.fully_shard(module, mesh=mesh, mp_policy=policy)
    isoshard.set_gradient_reduce_sum(model)
    optimizer = isoshard.AdamW(model.parameters(), lr=5e-3)

    idle = 0
    for step in sampler.steps(loader, until=arguments.steps):
        weights = [isoshard.loss_weights(labels) for _, labels in step.batches]
        loss, auxiliary = isoshard.StepLoss(model, weights), isoshard.ExpertLosses(model, weights)
        for index, (inputs, labels) in step.run(model):
            total = loss.of(index, token_losses(model(inputs.to(mesh.device_type)), labels))
            logits, choices = [mixture.logits for mixture in mixtures], [mixture.choices for mixture in mixtures]
            total = total + 1e-2 * auxiliary.load_balancing(index, logits, choices)
            total = total + 1e-3 * auxiliary.router_z(index, logits)
            total.backward()
            idle += sum(EXPERTS - len(chosen.unique()) for chosen in choices)
        isoshard.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step.number % 10 == 0 or step.number == arguments.steps - 1:
            balance, z = auxiliary.load_balancing_value(), auxiliary.router_z_value()
            say(f"step {step.number:3}  loss {loss.value():.3f}  load balancing {balance:.3f}  router z {z:.3f}")
    say(f"On rank 0, an expert got no token in a micro-batch {idle} times.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a text file to train on (default: the Python manual)")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with world_mesh() as world:
        train(options, world)
