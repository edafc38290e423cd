"""Rule 7 under `torch.distributed.pipelining`."""

import pytest
import torch
from torch.utils.data import DataLoader

import isoshard
import reference
from checks import as_bytes, assert_same_bits, gradients_of, switch_on, weights_of
from models import feature_batches
from pipelines import SCHEDULES, Model, Pipeline, loss_of

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]
BF16 = isoshard.MixedPrecisionPolicy(torch.bfloat16)


def wrapper(wrap=isoshard.fully_shard):
    def wrap_stage(module, mesh):
        for each in (*module.blocks, module):
            wrap(each, mesh=mesh, mp_policy=BF16)
        isoshard.set_gradient_reduce_sum(module)

    return wrap_stage


def assert_is_the_ordered_sum(name, fan_in, wrap=isoshard.fully_shard):
    switch_on(fan_in=fan_in)
    pipeline, batches = Pipeline(name, wrapper(wrap), 8), feature_batches(16)
    expected = reference.gradients_on_tree(Model(), loss_of, batches, fan_in, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(pipeline.parameters(), 0.0)
    for _ in range(2):
        pipeline.step(batches[:8]), pipeline.step(batches[8:])
        gradients = pipeline.collect(gradients_of)
        assert_same_bits(gradients, {name: expected[name] for name in gradients})
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.sampled(2)
def test_every_schedule_gives_the_sum_of_a_plain_loop(name):
    assert_is_the_ordered_sum(name, (3, 2) if len(name) % 2 else ())


@pytest.mark.ranks(4, transports=["shm"])
def test_replicated_stages_do_when_the_last_micro_batch_ends_first():
    assert_is_the_ordered_sum("LoopedBFS", (3,), isoshard.replicate)


def train_with_dropout(name):
    def loss_in_two_backwards(output, target):
        """As a chunked loss does, it has a backward of its own, which comes before earlier micro-batches'."""
        if torch.is_grad_enabled():
            pipeline.modules[-1].blocks[-1](target).float().sum().backward()
        return (output.float() - target).square().sum()

    switch_on()
    pipeline = Pipeline(name, wrapper(), 8, loss_in_two_backwards, {"dropout": 0.5})
    optimizer = torch.optim.AdamW(pipeline.parameters(), 0.01)
    for batches in torch.stack(feature_batches(24)).chunk(3):
        pipeline.step(list(batches))
        torch.nn.utils.clip_grad_norm_(pipeline.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return as_bytes(pipeline.collect(weights_of))


def test_dropout_clipping_and_extra_backwards_depend_on_neither_the_ranks_nor_the_schedule(cluster):
    runs = [(2, "LoopedBFS"), (4, "LoopedBFS"), (4, "InterleavedZeroBubble"), (2, "Interleaved1F1B")]
    first, *others = (cluster.run(train_with_dropout, count, name=name) for count, name in runs)
    assert all(other[0] | other[-1] == first[0] | first[-1] for other in others)


@pytest.mark.ranks(4, transports=["shm"])
def test_a_loaders_batch_that_the_schedule_splits_is_an_error():
    switch_on()
    pipeline = Pipeline("1F1B", wrapper(), 4)
    batches = iter(DataLoader(feature_batches(4), batch_size=4))
    pipeline.step(list(next(batches)))
    with pytest.raises(RuntimeError, match="a pipeline splits a loader's batch"):
        torch.optim.SGD(pipeline.parameters()).step()
