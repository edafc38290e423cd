"""One call of `replicate` sends gradients while the backward goes on, with the bits of plain PyTorch."""

import os
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
from checks import assert_same_bits, gradients_of, rank, ranks, run_backwards

LAYERS, WIDTH = 12, 128


class Chain(nn.Module):
    """It runs its layers in another order than it lists them."""

    def __init__(self, habit=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.order, self.habit = random.Random(0).sample(range(LAYERS), LAYERS), habit

    def forward(self, x):
        first, *others = (self.layers[index] for index in self.order)
        x = first(x)
        for place, layer in enumerate(others):
            if self.habit == "a rank's own path" and place == 5 and x.sum() > 0:
                continue
            is_nested = self.habit in ("reentrant", "also nested") and place % 2
            x = (checkpoint(layer, x, use_reentrant=True) if is_nested else layer(x)).tanh()
        return others[1](x) if self.habit == "also nested" else first(x) if self.habit == "used twice" else x


def loss_of(model, x):
    return model(x).float().square().sum()


def batches():
    rows = torch.randn(ranks(), 3, WIDTH, generator=torch.Generator("cpu").manual_seed(1), device="cpu")
    return list(rows.to(torch.get_default_device()))


def replicated(model, dtype=None):
    os.environ["ISOSHARD_SHRINK"] = "16"  # So that each layer fills a bucket.
    isoshard.replicate(model, mp_policy=isoshard.MixedPrecisionPolicy(dtype))
    isoshard.set_gradient_reduce_sum(model)
    return model


@pytest.mark.ranks(3)
@pytest.mark.parametrize("habit", [None, "used twice", "a rank's own path", "reentrant", "also nested"])
def test_most_gradients_have_left_before_the_backward_reaches_the_first_layer(habit):
    model, sent = replicated(Chain(habit)), []

    def watch(module, inputs, output):
        output.register_hook(lambda _: sent.append(isoshard.stats(model).exchange_bytes))

    model.layers[model.order[0]].register_forward_hook(watch)
    expected = reference.gradients(Chain(habit), loss_of, batches())
    for _ in range(4):  # The last is replayed.
        model.zero_grad()
        before = isoshard.stats(model).exchange_bytes
        assert_same_bits(run_backwards(model, loss_of, batches()), expected)
    assert sent[-1] - before > (isoshard.stats(model).exchange_bytes - before) / 2


@pytest.mark.ranks(2)
def test_cast_copies_outlast_their_buckets_exchange():
    model = replicated(Chain("used twice"), torch.bfloat16)
    expected = reference.gradients(
        Chain("used twice"), lambda m, x: loss_of(m, x.bfloat16()), batches(), dtype=torch.bfloat16
    )
    for _ in range(4):
        model.zero_grad()
        assert_same_bits(run_backwards(model, loss_of, batches()), expected)


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(("source", "target"), [(1, 9), (9, 1)])
def test_a_weight_can_be_tied_across_buckets_at_any_time(steps_before, source, target):
    model, plain = replicated(Chain()), Chain()
    for _ in range(steps_before):
        loss_of(model, batches()[rank()]).backward()
        model.zero_grad()
    for each in (model, plain):
        each.layers[target].weight = each.layers[source].weight
    for _ in range(3):
        model.zero_grad()
        run_backwards(model, loss_of, batches())
        assert_same_bits(gradients_of(model), reference.gradients(plain, loss_of, batches()))
