"""What is not supported, or is a mistake, is refused with the fix. These run as one rank, with no process group."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import Shard

import isoshard
from checks import run_backwards, wrap
from models import LanguageModel


def test_no_process_group_is_started_for_one_rank():
    run_backwards(wrap(LanguageModel()))
    assert not dist.is_initialized()


def test_a_launcher_without_a_process_group_is_not_taken_for_one_rank(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match="init_process_group"):
        isoshard.fully_shard(nn.Linear(2, 2))


@pytest.mark.parametrize(
    "name, value",
    [
        ("ISOSHARD_TIMEOUT", "soon"),
        ("ISOSHARD_TIMEOUT", "-1"),
        ("ISOSHARD_REDUCTION", "fast"),
        ("ISOSHARD_SHRINK", "0"),
    ],
)
def test_bad_settings(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=f"{name} is '{value}'"):
        isoshard.fully_shard(nn.Linear(2, 2))


@pytest.mark.parametrize(
    "options",
    [
        {"shard_placement_fn": lambda parameter: Shard(1)},
        {"offload_policy": True},
        {"reshard_after_forward": 2},
        {"dp_mesh_dims": "dp"},
    ],
)
def test_bad_options_leave_the_module_as_it_was(options):
    layer = nn.Linear(2, 2)
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=next(iter(options))):
        isoshard.fully_shard(layer, **options)
    assert type(layer) is nn.Linear and type(layer.weight) is nn.Parameter


def test_no_public_method_falls_through_to_stock_fsdp2():
    for name, method in inspect.getmembers(fsdp.FSDPModule, inspect.isfunction):
        assert name.startswith("_") or getattr(isoshard.FSDPModule, name) is not method, name
    with pytest.raises(NotImplementedError, match="set_custom_all_gather is not supported"):
        isoshard.fully_shard(nn.Linear(2, 2)).set_custom_all_gather(None)


@pytest.mark.parametrize("factor", [0, -1, float("nan"), float("inf"), 1e-60])
def test_bad_divide_factors(factor):
    with pytest.raises(RuntimeError, match="Use a positive number"):
        isoshard.fully_shard(nn.Linear(2, 2)).set_gradient_divide_factor(factor)


@pytest.mark.parametrize("dtype, error", [(torch.int8, RuntimeError), ("bf16", TypeError)])
def test_bad_compute_dtypes(dtype, error):
    with pytest.raises(error, match="param_dtype is"):
        wrap(nn.Linear(2, 2), dtype=dtype)


@pytest.mark.parametrize("wrapper", [isoshard.fully_shard, isoshard.replicate])
def test_things_that_cannot_be_units(wrapper):
    with pytest.raises(ValueError, match="already wrapped"):
        wrapper(wrapper(nn.Linear(2, 2)))
    with pytest.raises(ValueError, match="ModuleList has no forward"):
        wrapper(LanguageModel().blocks)
    with pytest.raises(NotImplementedError, match="'weight' has sparse=True"):
        wrapper(nn.Embedding(3, 2, sparse=True))
    with pytest.raises(ValueError, match="lazy module"):
        wrapper(nn.LazyLinear(2))


def test_a_sharded_module_cannot_be_copied():
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(isoshard.fully_shard(nn.Linear(2, 2)))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(isoshard.fully_shard(nn.Linear(2, 2)))


def test_a_tie_across_units_that_is_made_later_is_refused():
    model = LanguageModel()
    run_backwards(wrap(model, units=[model.head]))
    model.head.weight = model.embed.weight
    with pytest.raises(ValueError, match="'weight' of 'head' is tied to 'embed.weight'.* before the first forward"):
        run_backwards(model)


def test_a_tie_to_a_module_outside_every_unit_is_not_silently_broken():
    model = LanguageModel(tied=True)
    isoshard.fully_shard(model.embed)
    with pytest.raises(RuntimeError, match="wrap both of its modules in one unit"):
        run_backwards(model)


def test_a_sum_switch_that_finds_no_unit_is_an_error():
    with pytest.raises(ValueError, match="found no unit"):
        isoshard.set_gradient_reduce_sum(LanguageModel())
