"""Swapping a parameter's `.data` acts as in plain PyTorch, whether or not its unit is still gathered."""

import itertools

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from checks import assert_same_bits, weights_of, wrap
from models import Perceptron, feature_batches

two_ranks = pytest.mark.ranks(2, transports=["shm"])


@torch.no_grad()
def swap(model, take, when):
    batch, reshard = feature_batches(1)[0], getattr(model, "reshard", lambda: None)
    shadows = [parameter.data * 0.5 for parameter in model.parameters()]
    if when != "resharded":
        model(batch)
    backups = [take(parameter) for parameter in model.parameters()]
    if when == "resharded after the backup":
        reshard()
    for parameter, shadow in zip(model.parameters(), shadows, strict=True):
        parameter.data = shadow
    swapped = model(batch)
    for parameter, backup in zip(model.parameters(), backups, strict=True):
        parameter.data = backup
    return {"swapped": swapped.float(), "restored": model(batch).float()}


@two_ranks
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_an_average_is_swapped_in_and_out(dtype):
    takes = [lambda p: p.data, lambda p: p.detach(), lambda p: p.data.clone(), lambda p: torch.clone(p).detach()]
    for take, when in itertools.product(takes, ["resharded", "gathered", "resharded after the backup"]):
        model, plain = wrap(Perceptron(), "zero2", dtype, units=[]), Perceptron()
        if dtype and take in takes[2:] and when != "resharded":
            with pytest.raises(
                RuntimeError, match="^isoshard: .*float32 values (would be lost|without loss).* reshard"
            ):
                swap(model, take, when)
            if (take, when) != (takes[2], "gathered"):
                continue  # The error came only as the backup was put back.
        else:
            plain.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
            assert_same_bits(swap(model, take, when), swap(plain.to(dtype), take, when))
        model.reshard()
        assert_same_bits(weights_of(model), weights_of(Perceptron()))


@two_ranks
def test_a_copy_takes_a_shard_in_a_forward_and_refuses_what_it_cannot_hold():
    model, plain, batch = wrap(Perceptron(), "zero2", None, units=[]), Perceptron(), feature_batches(1)[0]
    for each in (model, plain):
        layer = each.blocks[0][0]
        shadow = layer.weight.data * 0.5
        layer.register_forward_pre_hook(lambda layer, _, shadow=shadow: setattr(layer.weight, "data", shadow))
    shard, _ = model.blocks[1][0].weight.data, model(batch)
    weight = model.blocks[1][0].weight
    with pytest.raises(TypeError, match="^isoshard: set_ cannot .* DTensor"), torch.no_grad():
        weight.set_(shard)
    with pytest.raises(TypeError, match="^isoshard: a gathered parameter cannot take a TwoTensor"):
        weight.data = TwoTensor(torch.ones(6, 6), torch.ones(6, 6))
    assert torch.equal(model(batch), plain(batch))
    assert_same_bits(weights_of(model), weights_of(plain))


@two_ranks
def test_compiled_code_reads_a_copys_data():
    model, plain, batch = Perceptron(), Perceptron(), feature_batches(1)[0]
    for layer in (model.blocks[1][0], plain.blocks[1][0]):
        layer.forward = lambda x, layer=layer: x @ layer.weight.data + layer.bias.detach()
    model.blocks[1].compile(backend="eager", fullgraph=True)
    assert torch.equal(wrap(model, dtype=None)(batch), plain(batch))
