"""The contract on a language model, and how `.grad` behaves around it."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Shard

import isoshard
import reference
from checks import (
    STRATEGIES,
    assert_meets_contract,
    assert_same_bits,
    gradients_of,
    rank,
    ranks,
    relative_error,
    run_backwards,
    weights_of,
    whole,
    wrap,
)
from models import LanguageModel, next_token_loss, token_batches

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.mark.ranks(0, 1, 2, 3, 4)
@every_strategy
@pytest.mark.sampled(2)
def test_the_sum_does_not_depend_on_the_rank_count(strategy):
    assert_meets_contract(LanguageModel(tied=True), strategy)


@pytest.mark.ranks(3)
@every_strategy
def test_the_default_is_the_mean_of_each_backward(strategy):
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches(), ranks(), divisor=ranks())
    assert_same_bits(run_backwards(wrap(LanguageModel(), strategy, None, mean=True)), expected)


@pytest.mark.ranks(2, transports=["shm"])
def test_two_ranks_in_fp32_match_stock_fsdp2():
    stock = LanguageModel()
    for module in [*stock.blocks, stock]:
        fsdp.fully_shard(module)
    assert_same_bits(run_backwards(wrap(LanguageModel(), dtype=None, mean=True)), run_backwards(stock))


@pytest.mark.ranks(0, 3)
@every_strategy
@pytest.mark.sampled(2)
def test_stock_optimizers_train_as_on_one_process(strategy):
    model, plain = wrap(LanguageModel(), strategy), LanguageModel()
    optimizers = [torch.optim.SGD(m.parameters(), lr=2**-10, momentum=0.5) for m in (model, plain)]
    for step in range(3):
        run_backwards(model)
        expected = reference.gradients(plain, next_token_loss, token_batches(), dtype=torch.bfloat16)
        for name, parameter in plain.named_parameters():
            parameter.grad = expected[name]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
    assert_same_bits(weights_of(model), weights_of(plain))


@pytest.mark.ranks(3, transports=["shm"])
def test_parameters_and_gradients_are_dtensors_cut_as_by_chunk():
    model, plain = wrap(LanguageModel()), LanguageModel()
    run_backwards(model)
    assert isinstance(model, fsdp.FSDPModule)
    assert type(model).__name__ == "LanguageModel"
    for parameter, original in zip(model.parameters(), plain.parameters(), strict=True):
        assert isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor)
        assert parameter.placements == parameter.grad.placements == (Shard(0),)
        assert torch.equal(parameter.to_local(), original.chunk(ranks())[rank()])


@pytest.mark.ranks(3)
def test_replicas_keep_their_parameters_and_start_from_rank_0():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(1500, 1500), nn.BatchNorm1d(1500))  # More than one batch of the broadcast.
        model[0].weight.data = model[0].weight.data.t()
        model[1].running_mean.normal_()
        model.register_buffer("repeated", torch.randn(3).expand(2, 3))
        return model

    model = build(rank())
    before = list(model.parameters())
    isoshard.replicate(model)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert_same_bits(model.state_dict(), build(0).state_dict())


@pytest.mark.ranks(2)
def test_one_replica_can_evaluate_alone():
    model = wrap(LanguageModel(), "replicate")
    if rank() == 0:
        with torch.no_grad():
            model(token_batches()[0])
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches(), dtype=torch.bfloat16)
    assert_same_bits(run_backwards(model), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_replicated_weight_used_outside_the_forward_is_still_summed(dtype):
    def loss_of(model, tokens):
        return next_token_loss(model, tokens) * 0 + model.head.weight.float().sum() * tokens.sum()

    gradient = run_backwards(wrap(LanguageModel(), "replicate", dtype), loss_of)["head.weight"]
    assert torch.equal(gradient, torch.full_like(gradient, sum(batch.sum() for batch in token_batches())))


@pytest.mark.ranks(2)
@every_strategy
def test_a_gradient_that_the_user_holds_is_not_overwritten(strategy):
    model = wrap(LanguageModel(), strategy)
    before = run_backwards(model)["head.weight"].clone()
    held = model.head.weight.grad
    model.zero_grad()
    run_backwards(model, lambda m, batch: 3 * next_token_loss(m, batch))
    assert torch.equal(whole(held), before)


@pytest.mark.ranks(2, transports=["shm"])
def test_zero_grad_between_forward_and_backward_reaches_gathered_units():
    model = wrap(LanguageModel(), "zero2")
    run_backwards(model)
    batches = token_batches(ranks())
    loss = next_token_loss(model, batches[rank()])
    model.zero_grad()
    loss.backward()
    expected = reference.gradients(LanguageModel(), next_token_loss, batches, dtype=torch.bfloat16)
    assert_same_bits(gradients_of(model), expected)


@pytest.mark.ranks(3)
@every_strategy
def test_accumulating_without_communication_is_right_to_rounding(strategy):
    model, batches = wrap(LanguageModel(), strategy), token_batches()
    mine = batches[rank() :: ranks()]
    for batch in mine:
        model.set_requires_gradient_sync(batch is mine[-1])
        next_token_loss(model, batch).backward()
    assert isoshard.stats(model).exchanges == len(model.blocks) + 1
    expected = reference.gradients(LanguageModel(), next_token_loss, batches, dtype=torch.bfloat16)
    assert all(relative_error(gradient, expected[name]) < 1e-6 for name, gradient in gradients_of(model).items())


@pytest.mark.ranks(2)
@every_strategy
def test_an_optimizer_can_step_in_a_post_accumulate_hook(strategy):
    model, plain = wrap(LanguageModel(), strategy), LanguageModel()

    def step(parameter):
        parameter.data.sub_(parameter.grad)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    batches = token_batches(ranks())
    run_backwards(model, batches=batches)
    gradients = reference.gradients(plain, next_token_loss, batches, dtype=torch.bfloat16)
    assert_same_bits(weights_of(model), {name: weight - gradients[name] for name, weight in weights_of(plain).items()})
