"""Weights that are tied across units."""

import copy

import pytest
import torch
from torch import nn

import isoshard
import reference
from checks import STRATEGIES, assert_meets_contract, assert_same_bits, device, run_backwards, weights_of, wrap
from models import LanguageModel, next_token_loss, token_batches


def expected_gradients(loss_of=next_token_loss):
    return reference.gradients(LanguageModel(1, tied=True), loss_of, token_batches(), dtype=torch.bfloat16)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]], ids="+".join)
def test_a_tie_across_units_has_the_bits_of_one_unit(strategy, names):
    model = LanguageModel(1, tied=True)
    assert_meets_contract(model, strategy, units=[*model.blocks, *map(model.get_submodule, names)])
    assert model.head.weight is model.embed.weight


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("then", ["nothing", "to_empty", "replace"])
def test_a_tie_that_is_made_after_wrapping_holds(then):
    model = LanguageModel(1)
    wrap(model, units=[model.embed])
    if then == "replace":
        model.embed.weight = nn.Parameter(model.embed.weight.detach().clone())
    model.head.weight = model.embed.weight
    if then == "to_empty":
        model.to_empty(device=device()).load_state_dict(LanguageModel(1, tied=True).state_dict())
    assert_same_bits(run_backwards(model), expected_gradients())


@pytest.mark.ranks(2)
def test_a_unit_that_has_given_its_weight_away_still_runs_alone():
    def loss_of(model, tokens):
        return model.embed(tokens).float().square().sum() + next_token_loss(model, tokens)

    model = LanguageModel(1, tied=True)
    table = model.embed.weight.detach().bfloat16()
    wrap(model, units=[model.embed, model.head])
    assert_same_bits(run_backwards(model, loss_of), expected_gradients(loss_of))
    model.head.unshard()
    assert torch.equal(model.head.weight, table)
    assert isinstance(model.head.state_dict()["weight"], torch.distributed.tensor.DTensor)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_a_copy_keeps_the_tie_and_a_checkpoint_has_it(tmp_path):
    model = LanguageModel(1, tied=True)
    twin = copy.deepcopy(wrap(model, "replicate", units=[model.embed, model.head]))
    assert_same_bits(run_backwards(twin), expected_gradients())
    other = LanguageModel(1, tied=True, seed=3)
    isoshard.save(tmp_path, twin)
    isoshard.load(tmp_path, wrap(other, units=[other.head]))
    assert_same_bits(weights_of(other), weights_of(LanguageModel(1, tied=True)))


def test_a_tie_with_no_unit_around_it_is_refused():
    model = LanguageModel(1, tied=True)
    isoshard.fully_shard(model.embed), isoshard.fully_shard(model.head)
    with pytest.raises(ValueError, match="'weight' of 'Linear' is tied to 'weight' of 'Embedding'.* contains both"):
        run_backwards(model)


def test_a_tie_between_units_that_compute_in_different_dtypes_is_refused():
    model = LanguageModel(1, tied=True)
    isoshard.fully_shard(model.embed)
    with pytest.raises(ValueError, match="their units differ in param_dtype"):
        wrap(model)
