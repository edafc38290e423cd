"""SUM means SUM, in bf16 too, on our units and on stock FSDP2."""

import os
import warnings

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import isoshard
from checks import gradients_of, rank, ranks, wrap


def nested():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 6, bias=False))).bfloat16()


def gradient_of(model):
    """Rank r's local gradient is 3 ** r everywhere."""
    model(torch.full((1, 4), 3.0 ** rank(), dtype=torch.bfloat16)).sum().backward()
    return gradients_of(model)["0.0.weight"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("library", ["isoshard", "stock"])
def test_the_result_is_the_exact_sum_not_zero_and_not_the_mean(library):
    model = nested()
    for module in (model[0][0], model[0], model):
        (isoshard if library == "isoshard" else fsdp).fully_shard(module)
    isoshard.set_gradient_reduce_sum(model)
    assert torch.equal(gradient_of(model), torch.full((6, 4), 4, dtype=torch.bfloat16))


@pytest.mark.ranks(2, transports=["shm"])
def test_stock_fsdp2_gets_both_of_its_switches():
    model, calls = fsdp.fully_shard(nested()), []
    model.set_gradient_divide_factor = model.set_force_sum_reduction_for_comms = calls.append
    isoshard.set_gradient_reduce_sum(model)
    assert [repr(call) for call in calls] == ["1.0", "True"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("factor", [1, 0.25, 8])
@pytest.mark.parametrize("forced", [False, True])
def test_the_divide_factor_alone_is_right(factor, forced):
    model = isoshard.fully_shard(nested())
    model.set_gradient_divide_factor(factor)
    model.set_force_sum_reduction_for_comms(forced)
    assert torch.equal(gradient_of(model), torch.full((6, 4), 4 / factor, dtype=torch.bfloat16))


@pytest.mark.ranks(2, transports=["c10d"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_no_collective_does_arithmetic(strategy):
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP"  # Through the process group, and not the engine's own sockets.
    model = wrap(nested(), strategy, mean=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.ones(ranks(), 4)).sum().backward()
    calls = {event.name for event in profile.events() if event.name.startswith("c10d::")}
    assert calls and not any("reduce" in name for name in calls), calls


def warnings_of_local_accumulation():
    model = wrap(nested(), "replicate")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            with model.no_sync():
                pass
    return [str(warning.message) for warning in caught]


def test_turning_synchronisation_off_in_sum_mode_warns_once(cluster):
    cluster.stop()  # Once for each process.
    ((message,),) = cluster.run(warnings_of_local_accumulation, 0)
    assert "depend on the number of ranks" in message
