"""A short training run that uses everything a real one does, for tests that stop and resume it."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import isoshard
from checks import weights_of, whole, wrap
from models import LanguageModel, token_batches


class Trainee(LanguageModel):
    """With dropout, a tie, a scalar, a buffer, a frozen layer, and a weight that gets its first gradient late."""

    def __init__(self, seed=0):
        super().__init__(layers=2, tied=True, seed=seed)
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.late = nn.Parameter(torch.randn(1, 22))
        self.register_buffer("offset", torch.randn(22))
        self.blocks[0].key.requires_grad_(False)

    def forward(self, tokens, is_late=True):
        x = F.dropout(self.embed(tokens), 0.2) + self.offset.to(self.late.dtype) + (self.late if is_late else 0)
        return self.head(self.run_blocks(x)) * self.temperature


def fingerprint(model, optimizer=None):
    tensors = [*weights_of(model).values(), model.offset]
    for parameter in model.parameters() if optimizer else ():
        if (state := optimizer.state.get(parameter)) and state["step"] > 0:
            tensors += [whole(state[name]) for name in ("step", "exp_avg", "exp_avg_sq")]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def train(until, strategy="full", resume=None, save=None, fan_in=None, dtype=torch.bfloat16):
    """Returns the fingerprint and the logged losses."""
    samples = [row for batch in token_batches(18) for row in batch]
    sampler = isoshard.MicroBatchSampler(samples, batch_size=2, micro_batches=8, fan_in=fan_in)
    model = wrap(Trainee(seed=1 if resume else 0), strategy, dtype)
    if fan_in:
        isoshard.set_reduction_tree(model, fan_in)
    optimizer = isoshard.AdamW(model.parameters(), lr=1 if resume else 1e-2)
    logged = []
    if resume:
        extra = isoshard.load(resume, model, optimizer)
        sampler.load_state_dict(extra["sampler"])
        logged = extra["logged"]
    for step in sampler.steps(DataLoader(samples, batch_sampler=sampler), until):
        loss = isoshard.StepLoss(model, [isoshard.loss_weights(t[:, 1:], "sqrt", ignore_index=0) for t in step.batches])
        for index, tokens in step.run(model):
            logits = model(tokens[:, :-1], is_late=step.number > 2).float()
            loss.of(index, F.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")).backward()
        norm = isoshard.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        logged.append((loss.value(), norm.item()))
    if save:
        isoshard.save(save, model, optimizer, {"sampler": sampler.state_dict(), "logged": logged})
    return fingerprint(model, optimizer), logged
