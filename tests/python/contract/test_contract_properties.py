"""Random models, dtypes, wrappings, strategies and rank counts all match the plain loop bit for bit."""

import functools

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, run_backwards
from cluster import TRANSPORTS

FLOATS = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64])
WIDTH = 5


class Cell(nn.Module):
    """Uses a parameter only in the micro-batches that its period divides."""

    def __init__(self, specs):
        super().__init__()
        self.specs = specs
        values = [(torch.randn(spec["shape"]) * 3).to(spec["dtype"]) for spec in specs]
        self.weights = nn.ParameterList(
            nn.Parameter(value, spec["trainable"] and value.is_floating_point())
            for value, spec in zip(values, specs, strict=True)
        )

    def forward(self, x, index):
        for weight, spec in zip(self.weights, self.specs, strict=True):
            if index % spec["period"]:
                continue
            if spec["lookup"] and weight.ndim == 2 and weight.numel():
                weight = F.embedding((torch.arange(9) ** 2 + index) % len(weight), weight)
            pattern = torch.arange(weight.numel() * WIDTH).view(-1, WIDTH).add(index).sin()
            x = x * (weight.flatten().float() @ pattern).cos() + 0.1
        return x * 1.5


class Network(nn.Module):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(case["seed"])
        self.cells = nn.ModuleList(Cell(cell["specs"]) for cell in case["cells"])
        self.gain = nn.Parameter(torch.randn(WIDTH))
        self.route = case["route"]

    def forward(self, index):
        x = torch.arange(WIDTH).add(index).cos() * self.gain.float()
        for position, period, is_checkpointed in self.route:
            cell = self.cells[position % len(self.cells)]
            output = checkpoint(cell, x, index, use_reentrant=False) if is_checkpointed else cell(x, index)
            x = output if index % period == 0 else x  # Some losses do not depend on some calls.
        return x


def loss_of(model, index):
    return model(index).square().sum()


specs = st.fixed_dictionaries(
    {
        "shape": st.lists(st.sampled_from([1, 2, 3, 5, 7, 17, 0]), max_size=3),
        "dtype": FLOATS | st.just(torch.float32) | st.just(torch.int8),
        "trainable": st.sampled_from([True, True, True, False]),
        "period": st.sampled_from([1, 1, 2, 3, 100]),
        "lookup": st.booleans(),
    }
)
cells = st.fixed_dictionaries(
    {"specs": st.lists(specs, max_size=4), "strategy": st.sampled_from([*STRATEGIES, None])},
)
cases = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1000),
        "cells": st.lists(cells, min_size=1, max_size=4),
        "route": st.lists(
            st.tuples(st.integers(0, 3), st.sampled_from([1, 1, 2]), st.booleans()), min_size=1, max_size=6
        ),
        "root": st.sampled_from(STRATEGIES),
        "dtype": st.none() | FLOATS,
        "reduce_dtype": st.sampled_from([None, None, torch.float32, torch.bfloat16, torch.float16]),
        "divisor": st.sampled_from([1, 1, None, 2.5]),
        "backwards": st.integers(1, 3),
    }
)


def matches_the_reference(case, count):
    model = Network(case)
    batches = list(range(1, count * case["backwards"] + 1))
    expected = reference.gradients(
        model,
        loss_of,
        batches,
        count,
        case["divisor"] or count,
        case["reduce_dtype"],
        dtype=case["dtype"],
    )
    policy = isoshard.MixedPrecisionPolicy(case["dtype"], case["reduce_dtype"], cast_forward_inputs=False)
    wrappers = {
        "full": functools.partial(isoshard.fully_shard, reshard_after_forward=True),
        "zero2": functools.partial(isoshard.fully_shard, reshard_after_forward=False),
        "replicate": isoshard.replicate,
    }
    strategies = [cell["strategy"] for cell in case["cells"]] + [case["root"]]
    for module, strategy in zip([*model.cells, model], strategies, strict=True):
        if strategy:
            wrappers[strategy](module, mp_policy=policy)
            if case["divisor"]:
                module.set_gradient_divide_factor(case["divisor"])
    for _ in range(2):  # The second step runs with what the first taught the prefetcher.
        model.zero_grad()
        assert_same_bits(run_backwards(model, loss_of, batches), expected)
        assert isoshard.stats(model).gathered_bytes == 0


@settings(max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(case=cases, count=st.integers(1, 4), transport=st.sampled_from(TRANSPORTS))
def test_any_model_gives_the_reference_gradients(cluster, case, count, transport):
    cluster.run(matches_the_reference, count, transport, case=case, count=count)
