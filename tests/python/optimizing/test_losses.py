"""`StepLoss` and `ExpertLosses`, against one process that holds the whole batch, in fp64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import isoshard
from checks import gradients_of, rank, ranks, relative_error, wrap

CLASSES, COUNT = 5, 12
POWERS = {"token": 1, "sample": 0, "sqrt": 0.5}


def samples_in(labels, ids):
    """The positions of each sample's valid tokens."""
    for row, row_ids in enumerate(ids.tolist()):
        for _, places in itertools.groupby(range(len(row_ids)), row_ids.__getitem__):
            if valid := [(row, place) for place in places if labels[row, place] != -100]:
                yield valid


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(seed=st.integers(0, 10**6), by=st.sampled_from(list(POWERS)), packed=st.booleans(), length=st.integers(0, 9))
def test_each_sample_weighs_a_power_of_its_length(seed, by, packed, length):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (3, length), generator=generator)
    ids = torch.randint(2, (3, length), generator=generator) * packed
    expected = torch.zeros(3, length, dtype=torch.float64)
    for sample in samples_in(labels.masked_fill(labels == 2, -100), ids):
        for place in sample:
            expected[place] = len(sample) ** POWERS[by] / len(sample)
    weights = isoshard.loss_weights(labels, by, ignore_index=2, sequence_ids=ids if packed else None)
    torch.testing.assert_close(weights, expected, rtol=1e-15, atol=0)


def classifier():
    torch.manual_seed(0)
    return nn.Linear(3, CLASSES).double()


def micro_batches():
    """Uneven, packed, and on every third one all padding."""
    generator = torch.Generator().manual_seed(1)
    for number in range(COUNT):
        labels = torch.randint(CLASSES, (2, 4 + number), generator=generator)
        labels[torch.rand(labels.shape, generator=generator) < (1 if number % 3 == 1 else 0.3)] = -100
        ids = torch.rand(labels.shape, generator=generator).lt(0.3).cumsum(1)
        yield torch.randn(*labels.shape, 3, generator=generator, dtype=torch.float64), labels, ids


def losses_of(model, x, labels):
    return F.cross_entropy(model(x).mT, labels, reduction="none")


def run_step(by, library="isoshard"):
    model, mine = classifier(), list(micro_batches())[rank() :: ranks()]
    isoshard.set_gradient_reduce_sum((isoshard if library == "isoshard" else fsdp).fully_shard(model))
    loss = isoshard.StepLoss(model, [isoshard.loss_weights(labels, by, sequence_ids=ids) for _, labels, ids in mine])
    for index, (x, labels, _) in enumerate(mine):
        loss.of(index, losses_of(model, x, labels)).backward()
    return loss.value(), {name: gradient.tolist() for name, gradient in gradients_of(model).items()}


def assert_close(gradients, plain):
    for name, parameter in plain.named_parameters():
        assert relative_error(torch.as_tensor(gradients[name], dtype=torch.float64), parameter.grad) < 1e-13, name


@pytest.mark.parametrize("by", POWERS)
def test_the_loss_is_the_whole_batchs_and_the_same_on_every_rank_count(cluster, by):
    plain, total, weight = classifier(), 0, 0
    for x, labels, ids in micro_batches():
        losses = losses_of(plain, x, labels)
        for sample in samples_in(labels, ids):
            total = total + len(sample) ** POWERS[by] * sum(losses[place] for place in sample) / len(sample)
            weight += len(sample) ** POWERS[by]
    (total / weight).backward()

    results = [result for count in (0, 2, 3, 4) for result in cluster.run(run_step, count, by=by)]
    assert all(result == results[0] for result in results)
    for value, gradients in (results[0], cluster.run(run_step, 2, by=by, library="stock")[0]):
        assert math.isclose(value, total.item() / weight, rel_tol=1e-14)
        assert_close(gradients, plain)


@pytest.mark.ranks(2)
def test_a_step_with_no_valid_token_gives_zero():
    model = wrap(classifier(), dtype=None)
    loss = isoshard.StepLoss(model, [isoshard.loss_weights(torch.full((2, CLASSES), -100))])
    part = loss.of(0, model(torch.ones(2, 3, dtype=torch.float64)) + torch.nan)
    part.backward()
    assert part == 0 and loss.value() == 0
    assert not any(gradient.any() for gradient in gradients_of(model).values())


@pytest.mark.ranks(1, 2, transports=["shm"])
@pytest.mark.parametrize("library", ["isoshard", "stock"])
def test_a_model_in_mean_mode_is_refused_with_the_fix(library):
    model = (isoshard if library == "isoshard" else fsdp).fully_shard(classifier())
    with pytest.raises(RuntimeError, match=r"averages its gradients.*isoshard\.set_gradient_reduce_sum\(model\)"):
        isoshard.StepLoss(model, [torch.ones(2)])


@pytest.mark.ranks(2, transports=["shm"])
def test_mistakes_on_one_rank_are_errors_on_all():
    model = wrap(classifier(), dtype=None)
    with pytest.raises(RuntimeError, match="on rank 1, a loss weight is negative"):
        isoshard.StepLoss(model, [torch.tensor([1, -100 * rank()])])
    loss = isoshard.StepLoss(model, [torch.ones(2, 3)] * (1 + rank()))
    with pytest.raises(RuntimeError, match=r"have shape \[\] and its weights \[2, 3\]"):
        loss.of(0, torch.ones(()))
    with pytest.raises(RuntimeError, match="there is no micro-batch 2"):
        loss.of(2, torch.ones(2, 3))
    loss.of(0, torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="on rank 1, micro-batch 1 has weights but no loss"):
        loss.value()


def expert_losses_of(plain, batches, per_round):
    """The usual formulas on each round's tokens together, with rounds weighted by their tokens."""
    balance, z, tokens = 0, 0, 0
    for first in range(0, len(batches), per_round):
        logits = torch.cat([plain(x)[labels != -100] for x, labels, _ in batches[first : first + per_round]])
        for layer in (logits, logits.sin()) if len(logits) else ():
            shares = F.one_hot(layer.topk(2).indices, CLASSES).double().mean((0, 1))
            balance = balance + len(logits) * CLASSES * (shares * layer.softmax(-1).mean(0)).sum() / 2
            z = z + layer.logsumexp(-1).square().sum() / 2
        tokens += len(logits)
    return balance / tokens, z / tokens


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_expert_losses_use_each_rounds_global_statistics(count, checkpointed):
    plain, batches = classifier(), list(micro_batches())[:count]
    balance, z = expert_losses_of(plain, batches, ranks())
    (balance + 0.1 * z).backward()

    model = wrap(classifier(), dtype=None)
    sampler = isoshard.MicroBatchSampler(batches, 1, count, shuffle=False)
    (step,) = sampler.steps(
        torch.utils.data.DataLoader(batches, batch_sampler=sampler, collate_fn=lambda rows: rows[0])
    )
    losses = isoshard.ExpertLosses(model, [labels != -100 for _, labels, _ in step.batches])

    def total_of(index, x):
        layers = [logits := model(x), logits.sin()]
        choices = [layer.topk(2).indices for layer in layers]
        return losses.load_balancing(index, layers, choices) + 0.1 * losses.router_z(index, layers)

    for index, (x, _, _) in step.run(model):
        (checkpoint(total_of, index, x, use_reentrant=False) if checkpointed else total_of(index, x)).backward()
    assert math.isclose(losses.load_balancing_value(), balance.item(), rel_tol=1e-13)
    assert math.isclose(losses.router_z_value(), z.item(), rel_tol=1e-13)
    assert_close(gradients_of(model), plain)
