"""Gradients that wait for synchronisation are cleared like any others, and a replicated model shows them."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import isoshard
import reference
from checks import STRATEGIES, assert_close, assert_same_bits, device, gradients_of, rank, ranks, run_backwards, wrap
from models import Perceptron, feature_batches, square_loss


def zero_in_place(model, optimizer, folder):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.data.zero_()


def set_to_none(model, optimizer, folder):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = None


def zero_if_present(model, optimizer, folder):
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad.zero_()


def load(model, optimizer, folder):
    isoshard.load(folder, model)


CLEARINGS = {
    "model": lambda model, optimizer, folder: model.zero_grad(),
    "parent": lambda model, optimizer, folder: nn.Sequential(model).zero_grad(set_to_none=False),
    "optimizer": lambda model, optimizer, folder: optimizer.zero_grad(),
    **{clear.__name__: clear for clear in (zero_in_place, set_to_none, zero_if_present, load)},
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", ["full", "replicate", "replicas apart"])
@pytest.mark.parametrize("clearing", CLEARINGS)
def test_a_cleared_micro_batch_leaves_no_trace(strategy, clearing, tmp_path):
    model, batches = Perceptron(), feature_batches(2)
    if strategy == "replicas apart":
        isoshard.set_gradient_reduce_sum(isoshard.fully_shard(model, mesh=init_device_mesh(device(), (2, 1))))
        switch = model.set_requires_all_reduce
    else:
        switch = wrap(model, strategy, None).set_requires_gradient_sync
    optimizer = torch.optim.SGD(model.parameters())
    isoshard.save(tmp_path, model)
    run_backwards(model, square_loss, batches)
    model.zero_grad(set_to_none=clearing != "zero_in_place")
    switch(False)
    square_loss(model, batches[0] * torch.nan).backward()
    CLEARINGS[clearing](model, optimizer, tmp_path)
    switch(True)
    assert_same_bits(
        run_backwards(model, square_loss, batches), reference.gradients(Perceptron(), square_loss, batches)
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clearing_one_optimizers_gradients_leaves_the_others(strategy):
    model, batches = wrap(Perceptron(), strategy, None), feature_batches(4)
    optimizer = torch.optim.SGD([model.blocks[0][0].bias])
    model.set_requires_gradient_sync(False)
    square_loss(model, batches[rank()]).backward()
    optimizer.zero_grad()
    model.set_requires_gradient_sync(True)
    expected, last = (reference.gradients(Perceptron(), square_loss, part) for part in (batches, batches[2:]))
    expected["blocks.0.0.bias"] = last["blocks.0.0.bias"]
    assert_close(run_backwards(model, square_loss, batches[2:]), expected, 1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_replica_shows_its_own_sum_and_a_change_to_that_counts(stored):
    def local(places):
        return reference.gradients(Perceptron().to(stored), square_loss, [batches[n] for n in places], len(places))

    batches = [batch.to(stored) for batch in feature_batches(6)]
    model = wrap(Perceptron().to(stored), "replicate", None)
    with model.no_sync():
        assert_same_bits(run_backwards(model, square_loss, batches[:4]), local([rank(), rank() + 2]))
    for parameter in model.parameters():
        parameter.grad.data.mul_(2)
    halves = [local([n, n + 2]) for n in range(ranks())], [local([n + 4]) for n in range(ranks())]
    expected = {name: sum(2 * a[name].float() + b[name] for a, b in zip(*halves, strict=True)) for name in halves[0][0]}
    assert_same_bits(
        run_backwards(model, square_loss, batches[4:]), {name: g.to(stored) for name, g in expected.items()}
    )


@pytest.mark.ranks(2)
def test_a_change_that_mixes_a_sum_over_ranks_with_a_local_one_is_refused():
    model, batches = wrap(Perceptron(), "replicate", None), feature_batches(2)
    run_backwards(model, square_loss, batches)
    with model.no_sync():
        run_backwards(model, square_loss, batches)
    model.blocks[0][0].weight.grad.mul_(0.5)
    with pytest.raises(RuntimeError, match="can no longer be told apart"):
        run_backwards(model, square_loss, batches)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_change_that_would_miss_a_shards_kept_gradient_is_refused_and_a_look_is_not():
    model, batches = wrap(Perceptron(), dtype=None), feature_batches(4)
    shards = list(model.parameters())

    def accumulate(handle):
        model.zero_grad()
        model.set_requires_gradient_sync(False)
        square_loss(model, batches[rank()]).backward()
        handle()
        model.set_requires_gradient_sync(True)
        return run_backwards(model, square_loss, batches[2:])

    for change in (
        lambda: torch._foreach_zero_([shard.grad for shard in shards]),
        lambda: nn.utils.clip_grad_value_(shards, 0.1),
        lambda: setattr(shards[0], "grad", torch.zeros_like(shards[0])),
    ):
        with pytest.raises(RuntimeError, match="^isoshard: the .grad of '0.weight' .* synchronisation was off"):
            accumulate(change)
    assert_same_bits(accumulate(lambda: [shard.grad for shard in shards]), accumulate(lambda: None))


@pytest.mark.ranks(2)
def test_a_closure_may_hold_the_backward_that_exchanges():
    model, batches = wrap(Perceptron(), dtype=None), feature_batches(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    model.set_requires_gradient_sync(False)
    with pytest.raises(RuntimeError, match="the optimizer cannot see"):
        optimizer.step(lambda: square_loss(model, batches[rank()]).backward())
    model.set_requires_gradient_sync(True)
    optimizer.step(lambda: square_loss(model, batches[2 + rank()]).backward())
    assert_close(gradients_of(model), reference.gradients(Perceptron(), square_loss, batches), 1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_autograd_grad_exchanges_what_was_kept_and_adds_nothing(strategy):
    model, batches = wrap(Perceptron(), strategy, None), feature_batches(4)
    model.set_requires_gradient_sync(False)
    square_loss(model, batches[rank()]).backward()
    model.set_requires_gradient_sync(True)
    features = batches[2 + rank()].requires_grad_()
    torch.autograd.grad(square_loss(model, features), features)
    assert_same_bits(gradients_of(model), reference.gradients(Perceptron(), square_loss, batches[:2]))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_load_leaves_the_zeros_that_were_under_kept_gradients(strategy, tmp_path):
    model, batch = wrap(Perceptron(), strategy, None), feature_batches(2)[rank()]
    isoshard.save(tmp_path, model)
    square_loss(model, batch).backward()
    model.zero_grad(set_to_none=False)
    model.set_requires_gradient_sync(False)
    square_loss(model, batch).backward()
    isoshard.load(tmp_path, model)
    assert_same_bits(gradients_of(model), {name: torch.zeros_like(p) for name, p in Perceptron().named_parameters()})


@pytest.mark.ranks(2, transports=["shm"])
def test_kept_gradients_outlast_a_change_to_another_parameter():
    model, batches = wrap(Perceptron(), dtype=None, units=[]), feature_batches(4)
    model.set_requires_gradient_sync(False)
    square_loss(model, batches[rank()]).backward()
    model.unused = nn.Parameter(torch.ones(3))
    model.set_requires_gradient_sync(True)
    expected = reference.gradients(Perceptron(), square_loss, batches) | {"unused": None}
    assert_close(run_backwards(model, square_loss, batches[2:]), expected, 1e-6)
