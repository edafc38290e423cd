"""What scripts that were written for DDP do, on `replicate`. DDP itself gives the expected values."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import isoshard
import reference
from checks import assert_close, assert_same_bits, gradients_of, rank, ranks, run_backwards, weights_of, wrap
from isoshard._switch.trainers.replicas import replicate_if_unwrapped
from models import LanguageModel, Perceptron, feature_batches, next_token_loss, square_loss, token_batches

pytestmark = pytest.mark.devices("cpu")


def with_batch_norm():
    model = Perceptron()
    model.blocks[0].append(nn.BatchNorm1d(6))
    return model


def on_both(train, **options):
    """Each one's state, after `train` has had it."""
    ours, stock = with_batch_norm(), with_batch_norm()
    for block in ours.blocks:
        isoshard.replicate(block)
    train(isoshard.replicate(ours, **options))
    train(DistributedDataParallel(stock, **options))
    return ours.state_dict(), stock.state_dict()


def assert_like_ddp(ours, stock):
    """Two terms have only one sum."""
    assert_same_bits(ours, stock) if ranks() == 2 else assert_close(ours, stock, 1e-5)


def own_batches(count):
    return feature_batches(24)[rank() :: ranks()][:count]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("counts", [(1, 4, 2), (5, 0, 5)], ids=str)
@pytest.mark.parametrize("by_all", [True, False])
@pytest.mark.parametrize("clears", ["first", "after the forward"])
def test_join_gives_ddps_weights_whichever_ranks_run_out(counts, by_all, clears):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with Join([model], divide_by_initial_world_size=by_all):
            for batch in own_batches(counts[rank()]):
                optimizer.zero_grad() if clears == "first" else None
                loss = square_loss(model, batch)
                optimizer.zero_grad(set_to_none=False) if clears != "first" else None
                loss.backward()
                optimizer.step()

    assert_like_ddp(*on_both(train))


@pytest.mark.ranks(2)
def test_join_goes_with_accumulation_and_another_joinable():
    def train(model):
        # DDP leaves a joined rank's `.grad` as it was, so its part of this optimizer would step with old gradients.
        is_ours, optimizer = isinstance(model, isoshard.ReplicatedModule), torch.optim.SGD(model.parameters(), 0.01)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01) if is_ours else optimizer
        with Join([model, optimizer] if is_ours else [model]):
            for batch in own_batches(2 + 2 * rank()):
                optimizer.zero_grad()
                square_loss(model, batch).backward()
                optimizer.step()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        model.zero_grad()
        with Join([model]):
            for index, batch in enumerate(own_batches(6 - 3 * rank())):
                with contextlib.nullcontext() if index % 2 else model.no_sync():
                    square_loss(model, batch).backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()

    assert_like_ddp(*on_both(train))


@pytest.mark.ranks(2)
def test_a_rank_that_has_joined_keeps_the_sum_that_the_others_go_on_from():
    model, batches = wrap(Perceptron(), "replicate", None), feature_batches(8)
    with Join([model]):
        for batch in batches[rank() :: 2][: 1 + 3 * rank()]:
            square_loss(model, batch)  # It has no backward.
            square_loss(model, batch).backward()
    expected = reference.gradients(Perceptron(), square_loss, [batches[0], *batches[1::2]])
    assert_same_bits(gradients_of(model), expected)


@pytest.mark.ranks(2, transports=["shm"])
def test_join_can_stop_all_ranks_with_the_first_and_refuses_what_it_cannot_do():
    model = wrap(Perceptron(), "replicate", None)
    with pytest.raises(RuntimeError, match="exhausted"), Join([model], throw_on_early_termination=True):
        for batch in own_batches(1 + rank()):
            square_loss(model, batch).backward()
    with pytest.raises(ValueError, match="Give Join the root"):
        Join([model.blocks[0]])
    mixed = Perceptron()
    isoshard.fully_shard(mixed.blocks[0])
    with pytest.raises(NotImplementedError, match="all replicated"):
        Join([isoshard.replicate(mixed)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_ranks_may_run_different_numbers_of_backwards_under_no_sync(broadcast_buffers):
    def train(model):
        optimizer, batches = torch.optim.SGD(model.parameters(), 0.01), itertools.cycle(own_batches(12))
        for step in range(4):
            with model.no_sync():
                for _ in range((rank() + step) % 3):
                    square_loss(model, next(batches)).backward()
            square_loss(model, next(batches)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_like_ddp(*on_both(train, broadcast_buffers=broadcast_buffers))


@pytest.mark.ranks(2)
def test_buffers_that_are_not_broadcast_may_differ_in_shape():
    layer = nn.Linear(6, 6)
    layer.register_buffer("table", torch.arange(1.0 + rank()))
    square_loss(isoshard.replicate(layer, broadcast_buffers=False), own_batches(1)[0]).backward()
    assert layer.table.tolist() == [*range(1 + rank())]


@pytest.mark.ranks(2)
def test_a_copy_is_replicated_in_its_own_right():
    model = wrap(LanguageModel(1), "replicate")
    run_backwards(model)
    before, twin = gradients_of(model), copy.deepcopy(model)
    twin.load_state_dict(LanguageModel(1, seed=1).state_dict())
    expected = reference.gradients(LanguageModel(1, seed=1), next_token_loss, token_batches(), dtype=torch.bfloat16)
    twin.zero_grad()
    assert_same_bits(run_backwards(twin), expected)
    assert_same_bits(gradients_of(model), before)
    assert_same_bits(weights_of(model), weights_of(LanguageModel(1)))


@pytest.mark.ranks(2)
def test_one_rank_alone_can_keep_and_evaluate_an_average():
    model, plain, batches = wrap(Perceptron(), "replicate", None), Perceptron(), feature_batches(2)
    average, expected = AveragedModel(model) if rank() == 1 else None, AveragedModel(plain)
    for _ in range(3):
        run_backwards(model, square_loss, batches)
        torch.optim.SGD(model.parameters(), 0.1).step()
        if average is not None:
            plain.load_state_dict(model.state_dict())
            average.update_parameters(model), expected.update_parameters(plain)
            with torch.no_grad():
                assert torch.equal(average(batches[0]), expected(batches[0]))


def test_a_copy_has_its_own_lists_ignored_parameters_and_registered_methods():
    model, x = Perceptron(), feature_batches(1)[0]
    model.scale = nn.Parameter(torch.ones(6))
    isoshard.replicate(list(model.blocks[:2]))
    isoshard.replicate(model, ignored_params={model.scale}, mp_policy=isoshard.MixedPrecisionPolicy(torch.float32))
    model.infer = model.forward
    isoshard.register_fsdp_forward_method(model, "infer")
    twin = copy.deepcopy(model)
    twin.load_state_dict(Perceptron(seed=1).state_dict(), strict=False)
    assert torch.equal(twin.infer(x), Perceptron(seed=1)(x))
    assert "'scale' is trained and is in no unit" in str(isoshard.audit(twin)[0])
    assert twin.blocks[0]._isoshard_unit is twin.blocks[1]._isoshard_unit is not model.blocks[0]._isoshard_unit


@pytest.mark.ranks(2, transports=["shm"])
def test_a_copy_of_a_plain_part_of_a_sharded_unit_has_shards_of_its_own():
    model = wrap(LanguageModel(1))
    run_backwards(model)
    table = copy.deepcopy(model.embed)
    table.load_state_dict({name: value * 0 for name, value in table.state_dict().items()})
    assert not table.weight.full_tensor().any()
    assert_same_bits(weights_of(model), weights_of(LanguageModel(1)))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.reproducible
@pytest.mark.parametrize("kind", ["", ".replicate_with_fsdp"])
def test_the_switch_replaces_both_of_torchs_composable_replicates(kind):
    isoshard.reproducible()  # It includes the switch, and clears the tree that an earlier test may have left.
    replicate = __import__(f"torch.distributed._composable{kind}", fromlist=["replicate"]).replicate
    options = {} if kind else {"process_group": dist.group.WORLD, "bucket_cap_mb": 1}
    model = replicate(Perceptron(), **options)
    isoshard.set_gradient_reduce_sum(model)
    assert isinstance(model, isoshard.FSDPModule if kind else isoshard.ReplicatedModule)
    assert all(p.to_local().shape == p.shape for p in model.parameters()) if kind else True
    batches = feature_batches(4)
    assert_same_bits(
        run_backwards(model, square_loss, batches), reference.gradients(Perceptron(), square_loss, batches)
    )
    with pytest.raises((NotImplementedError, TypeError), match="mixed_precision"):
        replicate(Perceptron(), mixed_precision=object())


OWN = ["blocks.0.0.bias", "blocks.0.2.running_mean"]


def with_own_tensors():
    model = with_batch_norm()
    for name in OWN:
        model.state_dict()[name].add_(rank())
    return model


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("how", ["one unit", "a copy", "blocks first", "a trainer"])
def test_what_ddp_is_told_to_ignore_stays_each_ranks_own(how):
    ours, stock = with_own_tensors(), with_own_tensors()
    ours._ddp_params_and_buffers_to_ignore = stock._ddp_params_and_buffers_to_ignore = OWN
    if how == "blocks first":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(ours, OWN)
        isoshard.replicate(ours.blocks[0])
    replicate_if_unwrapped(ours) if how == "a trainer" else isoshard.replicate(ours)
    ours = copy.deepcopy(ours) if how == "a copy" else ours
    for model in (ours, DistributedDataParallel(stock)):
        for batch in own_batches(2):
            model.zero_grad()
            square_loss(model, batch).backward()
    assert_same_bits(ours.state_dict(), stock.state_dict())
    assert_same_bits(gradients_of(ours), gradients_of(stock))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("name", OWN)
def test_an_ignore_list_that_comes_after_a_block_was_replicated_is_refused(name):
    model = with_own_tensors()
    model._ddp_params_and_buffers_to_ignore = [name]
    isoshard.replicate(model.blocks[0])
    with pytest.raises(RuntimeError, match=f"^isoshard: .* ignore '{name}'"):
        isoshard.replicate(model)
