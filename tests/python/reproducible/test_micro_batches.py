"""`micro_batches`: a loop over it is `range` in one process, on any number of ranks."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import isoshard
from checks import as_bytes, assert_same_bits, gradients_of, rank, ranks, switch_on, weights_of, wrap
from ledgers import diverge
from models import Perceptron, feature_batches, square_loss

pytestmark = pytest.mark.reproducible


def wrapped(strategy="full", dtype=None, **options):
    switch_on(**options)
    return wrap(Perceptron(), strategy, dtype, mean=True)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_the_gradients_and_the_loss_are_those_of_a_plain_loop(strategy, count):
    model, plain, batches = wrapped(strategy), Perceptron(), feature_batches(count)
    losses = [square_loss(plain, batch) / count for batch in batches]
    for loss in losses:
        loss.backward()
    seen = []
    for k in (step := isoshard.micro_batches(model, count)):
        seen.append(k)
        model.set_requires_gradient_sync(k == count - 1)  # As a loop for DDP would.
        (loss := square_loss(model, batches[k]) / count).backward()
        step.add_loss(loss)
    assert seen == [k % count for k in range(rank(), math.ceil(count / ranks()) * ranks(), ranks())]
    assert len(step) == len(seen) and all(type(k) is int for k in seen)
    assert_same_bits(gradients_of(model), gradients_of(plain))
    assert step.total_loss() == math.fsum(loss.item() for loss in losses)


def train(steps=range(3), fan_in=(), save=None, resume=None, ledger=None):
    """Each step has two loops, one with two backwards in a micro-batch, and an evaluation between steps."""
    switch_on(5, fan_in=fan_in)
    model = wrap(Perceptron().bfloat16(), dtype=None, mean=True)
    optimizer, draws = torch.optim.AdamW(model.parameters(), 1e-2), {}
    if resume:
        isoshard.load(resume, model, optimizer)
    recorder = ledger and isoshard.Ledger(ledger, model)
    width = feature_batches(1)[0].shape[-1]
    for number in steps:
        rows = int(torch.randint(2, 6, ()))
        for loop, count in enumerate((5, 2)):
            for k in isoshard.micro_batches(model, count):
                draws[number, loop, k] = torch.rand(()).item(), random.random()
                for _ in range(1 + loop):
                    square_loss(model, F.dropout(torch.randn(rows, width), 0.3).bfloat16()).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for _ in isoshard.micro_batches(model, 3):
                model(torch.randn(1, width).bfloat16())
    if save:
        isoshard.save(save, model, optimizer)
    if recorder:
        recorder.close()
    return as_bytes(weights_of(model)), draws


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("fan_in", [(), (2, 2)], ids=str)
@pytest.mark.sampled(2)
def test_random_steps_give_one_result_on_any_rank_count_and_after_a_resume(cluster, fan_in, tmp_path):
    ((weights, draws),) = cluster.run(train, 1, fan_in=fan_in, ledger=tmp_path / "one")
    assert len(set(itertools.chain(*draws.values()))) == 2 * 3 * 7
    for count in (2, 3, 4):
        results = cluster.run(train, count, fan_in=fan_in, ledger=tmp_path / str(count))
        assert results[0][0] == weights and all(own.items() <= draws.items() for _, own in results)
        assert diverge(tmp_path / "one", tmp_path / str(count)).ok
    cluster.run(train, 3, steps=[0], fan_in=fan_in, save=tmp_path / "saved")
    assert cluster.run(train, 2, steps=[1, 2], fan_in=fan_in, resume=tmp_path / "saved")[0][0] == weights


@pytest.mark.ranks(1, 2, transports=["shm"])
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("source", ["list", "loader"])
def test_a_body_that_advances_an_iterator_is_exact_or_stops(source, count):
    model, plain, batches = wrapped(), Perceptron(), feature_batches(8)

    def run(each, loop):
        stream = iter(batches if source == "list" else DataLoader(batches, None))
        for _ in loop:
            square_loss(each, next(stream)).backward()
        return gradients_of(each)

    if ranks() == 1:
        assert_same_bits(run(model, isoshard.micro_batches(model, count)), run(plain, range(count)))
    else:
        with pytest.raises(RuntimeError, match="^isoshard: the body of micro_batches .* before the loop"):
            run(model, isoshard.micro_batches(model, count))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("count", [2, 4])
def test_one_batch_for_every_k_is_not_taken_for_an_iterator(count):
    model, plain, batch = wrapped(), Perceptron(), feature_batches(1)[0]
    for each, loop in ((model, isoshard.micro_batches(model, count)), (plain, range(count))):
        for _ in loop:
            square_loss(each, batch).backward()
    assert_same_bits(gradients_of(model), gradients_of(plain))


@pytest.mark.ranks(2, transports=["shm"])
def test_an_iterator_stops_even_if_noise_hides_it():
    switch_on()
    model, batches = isoshard.replicate(torch.nn.Linear(2, 2)), iter(torch.arange(16.0).view(8, 2))
    with pytest.raises(RuntimeError, match="other inputs when it ran the same k again"):
        for _ in isoshard.micro_batches(model, 4):
            model(next(batches) + torch.rand(2)).sum().backward()


@pytest.mark.ranks(2, transports=["shm"])
def test_loops_that_could_not_be_exact_stop():
    model, batches = wrapped("replicate"), feature_batches(4)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), weights_of(model)

    def refuses(message, count, body):
        with pytest.raises(RuntimeError, match=f"^isoshard: .*{message}"):
            for k in isoshard.micro_batches(model, count):
                body(k)
        optimizer.zero_grad()

    def backward(k):
        square_loss(model, batches[k]).backward()

    refuses("Step after the loop", 4, lambda k: (backward(k), optimizer.step()))
    refuses("more backwards than others", 4, lambda k: k in (0, 3) or backward(k))
    refuses(r"counts \[3, 4\]", 3 + rank(), backward)
    refuses("Use range there", 2, lambda k: list(isoshard.micro_batches(model, 2)))
    refuses("already differ between ranks", 3, lambda k: (k == 0 and optimizer.zero_grad(), backward(k)))
    refuses("clears or clips", 4, lambda k: (backward(k), torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)))
    refuses("clears or clips", 4, lambda k: (backward(k), torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)))
    assert_same_bits(weights_of(model), before)


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
@pytest.mark.parametrize("form", ["a list", "one backward after", "one backward before"])
def test_a_backward_outside_the_loop_stops(form, strategy):
    model, batches = wrapped(strategy), feature_batches(4)
    loop = isoshard.micro_batches(model, 4)
    with pytest.raises(RuntimeError, match="^isoshard: .* a backward outside it.* with a count of 1"):
        if form == "one backward after":
            sum(square_loss(model, batches[k]) for k in loop).backward()
        if form == "one backward before":
            square_loss(model, batches[0]).backward()
        for k in list(loop) if form == "a list" else loop:
            square_loss(model, batches[k]).backward()


@pytest.mark.ranks(3, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_penalty_after_the_loop_counts_once(strategy):
    model, plain, batches = wrapped(strategy), Perceptron(), feature_batches(4)
    for each, loop in ((model, lambda count: isoshard.micro_batches(model, count)), (plain, range)):
        for k in loop(4):
            square_loss(each, batches[k]).backward()
        if each is model and strategy == "full":
            sum(p.square().sum().full_tensor() for p in each.parameters()).backward()
            continue
        for _ in loop(1):
            sum(p.square().sum() for p in each.parameters()).backward()
    assert_same_bits(gradients_of(model), gradients_of(plain))


@pytest.mark.ranks(2, transports=["shm"])
def test_a_batch_that_is_fetched_ahead_from_each_ranks_own_seed_stops_even_after_steps_of_one():
    model = wrapped()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1337 + rank())
    for _ in isoshard.micro_batches(model, 1):
        square_loss(model, torch.randn(2, 6)).backward()
    optimizer.step()
    for _ in isoshard.micro_batches(model, 1):
        square_loss(model, batch := torch.randn(2, 6)).backward()
    with pytest.raises(RuntimeError, match="other inputs when it ran the same k again"):
        for _ in isoshard.micro_batches(model, 4):
            loss = square_loss(model, batch)
            batch = torch.randn(2, 6)
            loss.backward()


@pytest.mark.ranks(2, transports=["shm"])
def test_backwards_after_an_evaluation_keep_each_models_mean_or_sum():
    averaged, summed, plain, batch = wrapped(), wrap(Perceptron(), dtype=None), Perceptron(), feature_batches(1)[0]
    with torch.no_grad():
        for _ in isoshard.micro_batches(averaged, 1):
            averaged(batch)
    for model in (averaged, summed, plain):
        square_loss(model, batch).backward()
    assert_same_bits(gradients_of(averaged), gradients_of(plain))
    assert_same_bits(gradients_of(summed), {name: 2 * each for name, each in gradients_of(plain).items()})


@pytest.mark.ranks(2, transports=["shm"])
def test_evaluations_draw_other_numbers_than_each_other_and_than_training():
    model, draws = wrapped(), []
    for trains in (False, False, True):
        with torch.set_grad_enabled(trains):
            draws += [torch.rand(()).item() for _ in isoshard.micro_batches(model, 2)]
    assert len(set(draws)) == 3


@pytest.mark.ranks(1)
def test_bad_arguments_are_named():
    model = wrapped()
    for count in (0, -1, 2.0, "4", True, None, 1 << 70):
        with pytest.raises(ValueError, match="the count of micro-batches is"):
            isoshard.micro_batches(model, count)
    with pytest.raises(ValueError, match="found no unit in this Perceptron"):
        isoshard.micro_batches(Perceptron(), 2)
    with pytest.raises(RuntimeError, match="has not begun"):
        isoshard.micro_batches(model, 2).total_loss()


def test_without_the_switch_it_is_an_error():
    with pytest.raises(RuntimeError, match="^isoshard: micro_batches needs reproducible mode"):
        isoshard.micro_batches(Perceptron(), 2)
