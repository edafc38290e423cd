"""Ranks that hold the same rows never train on with different values."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import isoshard
import reference
from checks import assert_close, device, rank, run_backwards, weights_of, wrap
from models import Perceptron, feature_batches, square_loss

two_ranks = pytest.mark.ranks(2, transports=["shm"])


def train(model, optimizer, steps):
    for _ in range(steps):
        square_loss(model, feature_batches(2)[rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()


@two_ranks
@pytest.mark.parametrize("strategy", ["hsdp", "replicate"])
def test_a_change_that_only_some_replicas_make_is_an_error_on_every_rank(strategy):
    model = Perceptron()
    if strategy == "hsdp":
        mesh = init_device_mesh(device(), (2, 1))
        for module in [*model.blocks, model]:
            isoshard.fully_shard(module, mesh=mesh)
    else:
        wrap(model, strategy, None)
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.01), model.blocks[1][0].weight
    train(model, optimizer, 4)
    weight.detach().mul_(0.5)
    train(model, optimizer, 1)
    if rank() == 1:
        weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="^isoshard: replicas have come apart. In unit 'blocks.1', '0.weight'"):
        train(model, optimizer, 1)
    if rank() == 0:
        weight.detach().mul_(2)
    optimizer.zero_grad()
    train(model, optimizer, 2)


@two_ranks
def test_a_step_under_no_sync_needs_gradients_that_the_script_has_averaged():
    model, batches = wrap(Perceptron(), "replicate", None), feature_batches(2)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), weights_of(model)
    with model.no_sync():
        square_loss(model, batches[rank()]).backward()
    with pytest.raises(RuntimeError, match="^isoshard: .* a step would leave the replicas different"):
        optimizer.step()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    gradients = reference.gradients(Perceptron(), square_loss, batches)
    assert_close(weights_of(model), {name: before[name] - gradients[name] for name in before}, 1e-6)


@two_ranks
def test_a_write_through_a_gradients_data_that_differs_is_averaged():
    model, batches = wrap(Perceptron(), "replicate", None, mean=True), feature_batches(2)
    once = run_backwards(model, square_loss, batches)
    for parameter in model.parameters():
        parameter.grad.data.mul_(1 + 2 * rank())
    assert_close(run_backwards(model, square_loss, batches), {name: 3 * g for name, g in once.items()}, 1e-6)
