"""A write through a view that crosses the shards does what it does to a plain parameter."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from checks import assert_same_bits, device, ranks, weights_of, whole


def after_the_parameter_changed(weight):
    row = weight[3]
    weight.mul_(2)
    row.add_(1)


WRITES = {
    "a row": lambda weight: weight[3].zero_(),
    "rows through data": lambda weight: weight.data[1:4].mul_(2),
    "chunks": lambda weight: [chunk.add_(place) for place, chunk in enumerate(weight.chunk(2))],
    "the diagonal": lambda weight: weight.diagonal().zero_(),
    "a view of a view": lambda weight: weight.t()[:, 1:5][1:, 2].zero_(),
    "one row from another": lambda weight: weight[0].copy_(weight[4]),
    "out": lambda weight: torch.mul(weight[1], 2, out=weight[4]),
    "foreach": lambda weight: torch._foreach_mul_([weight[0], weight[4]], 2),
    "a kept view": after_the_parameter_changed,
    "the identity": nn.init.eye_,
}


def pair(dtype=None):
    torch.manual_seed(0)
    plain = nn.Linear(4, 5, dtype=dtype)
    mesh = init_device_mesh(device(), (2, 2) if ranks() == 4 else (ranks(),))
    return plain, isoshard.fully_shard(copy.deepcopy(plain), mesh=mesh)


@pytest.mark.ranks(2, 4, transports=["shm"])
@torch.no_grad()
def test_a_write_through_a_view_reaches_the_shards():
    plain, model = pair()
    for name, write in WRITES.items():
        write(plain.weight), write(model.weight)
        assert torch.equal(whole(model.weight), plain.weight), name
        assert torch.equal(model(torch.ones(4)), plain(torch.ones(4))), name
        model.reshard()


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
@torch.no_grad()
def test_a_views_full_tensor_is_a_plain_copy():
    plain, model = pair()
    rows = model.weight[1:4].full_tensor().mul_(2)
    assert type(rows) is torch.Tensor and torch.equal(rows, plain.weight[1:4] * 2)
    assert model.weight[3].to_local().numpy().tolist() == plain.weight[3].tolist()
    assert_same_bits(weights_of(model), weights_of(plain))


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("foreach", [False, True])
def test_torchs_optimizers_update_a_complex_vector_that_the_ranks_do_not_divide(foreach):
    for kind in (torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adamax):
        models = pair(torch.cfloat)
        for model in models:
            optimizer = kind(model.parameters(), 0.01, foreach=foreach)
            for _ in range(2):
                model(torch.ones(4, dtype=torch.cfloat)).abs().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(whole(models[1].bias), models[0].bias, rtol=0, atol=1e-6)
