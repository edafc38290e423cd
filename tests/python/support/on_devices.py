"""Set-ups and steps for the tests of the accelerator path."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import isoshard
import reference
import simulator
from checks import assert_same_bits, device, rank, ranks, weights_of, wrap
from models import LanguageModel, next_token_loss, token_batches

on_the_simulator = pytest.mark.devices(simulator.DEVICE)

OFFLOAD = {"offload_policy": isoshard.CPUOffloadPolicy()}
SET_UPS = {
    "full": {},
    "zero2": {"reshard_after_forward": False},
    "replicate": None,
    "hsdp": {"mesh": (2, 2)},
    "teams": {"reshard_after_forward": 2},
    "offload": OFFLOAD,
    "offload, not pinned": {"offload_policy": isoshard.CPUOffloadPolicy(pin_memory=False)},
    "offload, by columns": OFFLOAD | {"shard_placement_fn": lambda parameter: Shard(parameter.ndim - 1)},
    "offload, hsdp": OFFLOAD | {"mesh": (2, 2)},
}


def deep_model():
    """More units than one round takes, so that stages of different units overlap."""
    return LanguageModel(layers=11, width=8)


def large_model(layers=4):
    """Each unit has rounds of its own."""
    return LanguageModel(layers=layers, width=600)


def shard(model, options, library=isoshard, dtype=torch.bfloat16):
    if options is None:
        return wrap(model, "replicate", dtype)
    if "mesh" in options:
        options = options | {"mesh": init_device_mesh(device(), options["mesh"])}
    for module in [*model.blocks, model]:
        library.fully_shard(module, mp_policy=library.MixedPrecisionPolicy(dtype), **options)
    isoshard.set_gradient_reduce_sum(model)
    return model


def assert_trains_as_plain(
    build,
    options,
    dtype=torch.bfloat16,
    prepare=lambda _: None,
    backward=lambda loss: loss.backward(),
    before_step=lambda: None,
    steps=2,
):
    plain, model, batches = build(), shard(build(), options, dtype=dtype), token_batches(2 * ranks())
    prepare(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=2**-10, foreach=False) for each in (plain, model)]
    for _ in range(steps):
        before_step()
        expected = reference.gradients(plain, next_token_loss, batches, dtype=dtype)
        for name, parameter in plain.named_parameters():
            parameter.grad = expected[name]
        for batch in batches[rank() :: ranks()]:
            backward(next_token_loss(model, batch))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_bits(weights_of(model), weights_of(plain))
    return model


def steady_step(model, max_norm=None, **options):
    """Gives a function that takes a step, after one to warm up."""
    optimizer, batch = isoshard.AdamW(model.parameters(), **options), token_batches(ranks())[rank()]

    def step():
        next_token_loss(model, batch).backward()
        optimizer.step(max_norm=max_norm)
        optimizer.zero_grad()

    step()
    return step


def report_on(action):
    assert simulator.take_report().races == []
    action()
    report = simulator.take_report()
    assert report.races == [], report.races
    return report
