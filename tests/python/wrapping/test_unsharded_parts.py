"""What each rank keeps whole must be the same on all of them."""

import pytest
import torch
from torch import nn

import isoshard
from checks import rank

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.ranks(2, transports=["shm"])]


def test_a_scalar_that_differs_is_refused_until_a_load_makes_it_the_same():
    model = nn.Linear(4, 4)
    model.bias = nn.Parameter(torch.tensor(1.0 + rank()))
    isoshard.fully_shard(model)
    with pytest.raises(RuntimeError, match="^isoshard: 'bias' of 'Linear' differs between rank 0 and rank 1"):
        model(torch.zeros(1, 4))
    model.load_state_dict({"bias": torch.tensor(3.0)}, strict=False)
    assert model(torch.zeros(1, 4)).tolist() == [[3] * 4]


def test_4bit_weights_that_were_quantized_from_different_values_are_refused():
    linear_4bit = pytest.importorskip("bitsandbytes.nn").Linear4bit
    torch.manual_seed(rank())
    for wrapper in (isoshard.fully_shard, isoshard.replicate):
        with pytest.raises(RuntimeError, match="^isoshard: 'weight' of 'Linear4bit' differs between rank 0"):
            wrapper(linear_4bit(64, 64, bias=False, quant_type="nf4").to("cpu"))(torch.ones(2, 64))
