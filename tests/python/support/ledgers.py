"""A short run that keeps a ledger, and can be spoilt in any place."""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn

import isoshard
from checks import rank, ranks, weights_of, wrap
from isoshard._tools.ledger.diverging import Pairing
from isoshard._torch.internals import local_of

MICRO_BATCHES, STEPS = 6, 4


@dataclass(frozen=True)
class Flip:
    """Of one bit, on the rank that has the micro-batch."""

    where: str  # inputs, term, sum, weights or state
    step: int
    micro_batch: int = 0
    parameter: str = "1.0.weight"
    element: int = 0
    bit: int = 0

    def of(self, tensor):
        words = local_of(tensor).view(-1).data.view(torch.int32)  # Faulty memory moves no version counter.
        words[self.element % len(words)] ^= 1 << self.bit if self.bit < 31 else -(1 << 31)
        return tensor


def build(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    sizes = [(8, 12), (12, 18), (18, 6)]
    return nn.Sequential(*(nn.Sequential(nn.Linear(*size), nn.Tanh(), nn.Dropout(dropout)) for size in sizes))


def batch_of(step, k):
    return torch.randn(3, 8, generator=torch.Generator().manual_seed(100 * step + k), device="cpu").to(
        torch.get_default_device()
    )


def loss_of(model, batch):
    return model(batch).float().square().sum()


def train(path, strategy="full", flip=None, steps=range(STEPS), tree=(), lr=0.01, seed=0, checkpoint=None, **options):
    """Returns the weights after each step."""
    model = build(seed)
    wrap(model, strategy, None, units=list(model))
    isoshard.set_reduction_tree(model, tree)
    optimizer, history = isoshard.AdamW(model.parameters(), lr), []
    isoshard.load(checkpoint, model, optimizer) if steps[0] else None
    with isoshard.Ledger(path, model, **options):
        for step in steps:
            is_spoilt = flip is not None and (flip.step, flip.micro_batch % ranks()) == (step, rank())
            where, parameter = (flip.where, model.get_parameter(flip.parameter)) if is_spoilt else (None, None)
            flip.of(parameter) if where == "weights" else None
            for k in range(rank(), MICRO_BATCHES, ranks()):
                here = where if is_spoilt and k == flip.micro_batch else None
                hook = parameter.register_hook(lambda term: flip.of(term.clone())) if here == "term" else None
                with hook or contextlib.nullcontext():
                    loss_of(model, flip.of(batch_of(step, k)) if here == "inputs" else batch_of(step, k)).backward()
            flip.of(parameter.grad) if where == "sum" else None
            flip.of(optimizer.state[parameter]["exp_avg"]) if where == "state" else None
            isoshard.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            history.append([weight.view(torch.int32).tolist() for weight in weights_of(model).values()])
            isoshard.save(checkpoint, model, optimizer) if checkpoint and step == 1 else None
    return history


def diverge(first, second):
    return Pairing(first, second).first_difference()


def place_of(found):
    return found.step, found.micro_batch, found.stage, found.parameter
