"""When ranks disagree, every one of them gets an error that says how, and can carry on afterwards."""

import os
import re

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import isoshard
from checks import STRATEGIES, assert_meets_contract, assert_same_bits, device, rank, ranks, run_backwards, wrap
from models import LanguageModel, Layer, next_token_loss, token_batches


def reorder(model):
    up = model.blocks[1].up
    up._parameters = dict(reversed(up._parameters.items()))


DIFFERENCES = {
    "shape": (
        lambda model: setattr(model.blocks[1].up, "weight", nn.Parameter(torch.ones(11, 22))),
        "'up.weight' has shape [37, 22] on rank 0 and [11, 22] on rank 2",
    ),
    "dtype": (
        lambda model: model.blocks[1].key.half(),
        "'key.weight' has dtype float32 on rank 0 and float16 on rank 2",
    ),
    "name": (
        lambda model: model.blocks[1].add_module("lower", model.blocks[1]._modules.pop("down")),
        "is 'down.weight' on rank 0 and 'lower.weight' on rank 2",
    ),
    "order": (reorder, "is 'up.weight' on rank 0 and 'up.bias' on rank 2"),
    "requires_grad": (
        lambda model: model.blocks[1].down.bias.requires_grad_(False),
        "'down.bias' has requires_grad True on rank 0 and False on rank 2",
    ),
    "extra parameter": (
        lambda model: model.blocks[1].add_module("extra", nn.PReLU()),
        "is absent on rank 0 and 'extra.weight' on rank 2",
    ),
    "extra block": (lambda model: model.blocks.append(Layer()), " on rank 0 and '"),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("strategy", ["full", "replicate"])
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_different_models_are_refused_on_every_rank(strategy, difference):
    change, message = DIFFERENCES[difference]
    model = LanguageModel()
    if rank() == 2:
        change(model)
    with pytest.raises(RuntimeError, match="ranks wrapped different models.*" + re.escape(message)):
        run_backwards(wrap(model, strategy))
    assert_meets_contract(LanguageModel(), strategy)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_freezing_on_one_rank_later_is_refused(strategy):
    model = wrap(LanguageModel(), strategy)
    run_backwards(model)
    model.blocks[1].up.weight.requires_grad_(rank() == 0)
    with pytest.raises(RuntimeError, match=r"In unit 'blocks\.1', 'up\.weight' has requires_grad True on rank 0"):
        run_backwards(model)


@pytest.mark.ranks(2)
def test_different_divide_factors_are_refused():
    model = wrap(LanguageModel())
    model.set_gradient_divide_factor(rank() + 1)
    with pytest.raises(RuntimeError, match="divide factor is 1 on rank 0 and 2 on rank 1"):
        run_backwards(model)


@pytest.mark.ranks(2)
def test_synchronisation_that_is_off_on_one_rank_is_refused():
    model = wrap(LanguageModel())
    model.blocks[1].set_requires_gradient_sync(rank() == 0)
    with pytest.raises(RuntimeError, match=r"unit 'blocks\.1' is off on rank 1"):
        run_backwards(model)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("order, named", [((0, 2, 1), "blocks.1"), ((0, 1), "blocks.2"), ((1, 2), "blocks.0")])
def test_units_in_another_order_are_refused_by_name(order, named):
    model = wrap(LanguageModel())
    expected = run_backwards(model)
    if rank() == 1:
        model.run_blocks = nn.Sequential(*(model.blocks[index] for index in order)).forward
    with pytest.raises(RuntimeError, match=f"out of step. Rank 0 is gathering unit '{named}'"), torch.no_grad():
        model(token_batches()[0])
    vars(model).pop("run_blocks", None)
    model.zero_grad()
    assert_same_bits(run_backwards(model), expected)


@pytest.mark.ranks(2)
def test_a_skipped_backward_is_refused():
    model = wrap(LanguageModel())
    loss = next_token_loss(model, token_batches()[0])
    with pytest.raises(RuntimeError, match="out of step. Rank 0 is in the backward"):
        loss.backward() if rank() == 0 else next_token_loss(model, token_batches()[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_step_after_an_exception_works(strategy, phase):
    def fail(*_):
        raise ArithmeticError("planned")

    def fail_later(module, inputs, output):
        output.register_hook(fail)

    model = wrap(LanguageModel(), strategy)
    expected = run_backwards(model)
    handle = model.blocks[1].up.register_forward_hook(fail if phase == "forward" else fail_later)
    with pytest.raises(ArithmeticError, match="planned"):
        run_backwards(model)
    handle.remove()
    model.zero_grad()
    assert_same_bits(run_backwards(model), expected)


def transport_chosen(choices):
    os.environ["ISOSHARD_TRANSPORT"] = choices[rank()]
    try:
        return isoshard.stats(isoshard.fully_shard(nn.Linear(ranks(), 2))).transport
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize(
    "choices, outcome",
    [
        (["auto", "auto", "auto"], "shm"),
        (["auto", "auto", "c10d"], "c10d"),
        (["auto", "shm", "c10d"], "isoshard: ISOSHARD_TRANSPORT is shm on rank 1 and c10d on rank 2."),
        (["tcp", "tcp", "tcp"], "isoshard: ISOSHARD_TRANSPORT is 'tcp'. Set it to auto, shm or c10d."),
    ],
)
def test_all_ranks_agree_on_the_transport(cluster, choices, outcome):
    assert all(result.startswith(outcome) for result in cluster.run(transport_chosen, 3, choices=choices))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("when", ["at the start", "after a replacement", "after a load"])
def test_replicas_that_start_from_different_weights_are_refused(when):
    model, mesh = LanguageModel(), init_device_mesh(device(), (2, 2))
    for module in [*model.blocks, model]:
        isoshard.fully_shard(module, mesh=mesh)
    values = torch.arange(37.0) * (1 + (rank() == 3))
    for _ in range(0 if when == "at the start" else 2):
        run_backwards(model)
    if when == "after a replacement":
        model.blocks[1].up.bias = nn.Parameter(values)
    else:
        model.load_state_dict({"blocks.1.up.bias": values}, strict=False)
    with pytest.raises(RuntimeError, match=r"'blocks\.1', 'up\.bias' differs between rank 1 and rank 3.*same seed"):
        run_backwards(model)


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("name", ["samples", "seed", "next_step"])
def test_samplers_that_would_deal_different_data_are_refused(name):
    differs = {name: rank()}
    data = list(range(16 + differs.get("samples", 0)))
    sampler = isoshard.MicroBatchSampler(data, 2, 4, seed=differs.get("seed", 0))
    sampler.next_step = differs.get("next_step", 0)
    with pytest.raises(RuntimeError, match=f"the sampler has {name}=.* on rank 0 and {name}=.* on rank 1"):
        next(sampler.steps(DataLoader(data, batch_sampler=sampler)))
