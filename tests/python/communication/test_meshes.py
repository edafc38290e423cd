"""HSDP, sub-meshes, tensor parallelism, and cuts other than by rows."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import isoshard
import reference
from checks import assert_same_bits, device, gradients_of, rank, relative_error, run_backwards, weights_of
from models import LanguageModel, next_token_loss, token_batches

BF16 = isoshard.MixedPrecisionPolicy(torch.bfloat16)


def shard(model, library=isoshard, **options):
    for module in [*model.blocks, model]:
        library.fully_shard(module, **options)
    return model


def awkward_model():
    """With a scalar, a parameter stored in bf16, and one that only some micro-batches use."""
    model = LanguageModel(layers=2, tied=True)
    model.gain, model.rare = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(1, 22))
    model.blocks[0].up.bfloat16()
    return model


def awkward_loss(model, batch):
    index, tokens = batch
    handle = model.blocks[1].register_forward_pre_hook(
        lambda _, x: x[0] * model.gain * (model.rare if index in (2, 7) else 1)
    )
    with handle:
        return next_token_loss(model, tokens)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(2, 2), (4, 1), (1, 4)])
@pytest.mark.parametrize("divisor", [1, 4])
def test_hsdp_meets_the_contract_as_full_sharding_does(shape, divisor):
    model, batches = awkward_model(), list(enumerate(token_batches(8)))
    expected = reference.gradients(model, awkward_loss, batches, 4, divisor, dtype=torch.bfloat16)
    shard(model, mesh=init_device_mesh(device(), shape), mp_policy=BF16)
    if divisor == 1:
        isoshard.set_gradient_reduce_sum(model)
    assert model.embed.weight.placements == (Replicate(), Shard(0))
    assert_same_bits(run_backwards(model, awkward_loss, batches), expected)


@pytest.mark.ranks(4, transports=["shm"])
def test_hsdp_trains_saves_and_resumes_as_full_sharding_does(tmp_path):
    def train(mesh, steps, resume=False):
        model = shard(LanguageModel(layers=1), mesh=mesh, mp_policy=BF16)
        optimizer = isoshard.AdamW(model.parameters())
        if resume:
            isoshard.load(tmp_path, model, optimizer)
        for step in steps:
            run_backwards(model, batches=token_batches()[4 * step : 4 * step + 4])
            isoshard.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        isoshard.save(tmp_path, model, optimizer)
        return weights_of(model)

    flat, square = init_device_mesh(device(), (4,)), init_device_mesh(device(), (2, 2))
    expected = train(flat, range(3))
    train(square, range(2))
    assert_same_bits(train(square, [2], resume=True), expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("reduction", ["ordered", "native"])
def test_replicas_can_add_up_alone_until_the_last_backward(reduction):
    if reduction == "native":
        os.environ.update(ISOSHARD_REDUCTION="native", ISOSHARD_TRANSPORT="c10d")
    model, batches = awkward_model(), list(enumerate(token_batches()))
    model.float()
    expected = reference.gradients(model, awkward_loss, batches, 4, 4)
    shard(model, mesh=init_device_mesh(device(), (2, 2)))
    for step in range(3):
        assert all(parameter.grad is None for parameter in model.parameters())
        model.set_requires_all_reduce(step == 2)
        awkward_loss(model, batches[4 * step + rank()]).backward()
    # This mode opts out of the fixed order. A key's bias has no gradient but noise.
    errors = [relative_error(gradient, expected[name]) for name, gradient in gradients_of(model).items()]
    assert max(errors) < 1e-5


@pytest.mark.ranks(4)
def test_a_number_for_reshard_after_forward_gathers_from_the_forwards_copy():
    model, batches = awkward_model(), list(enumerate(token_batches(8)))
    expected = reference.gradients(model, awkward_loss, batches, 4, 4, dtype=torch.bfloat16)
    shard(model, reshard_after_forward=2, mp_policy=BF16)
    for step in range(2):
        loss = awkward_loss(model, batches[4 * step + rank()])
        assert isoshard.stats(model).gathered_bytes == 0
        shards = [parameter.to_local().data for parameter in model.parameters()]
        before = [values.clone() for values in shards]
        # A backward that still read the shards would show it.
        for values in shards if isoshard.stats(model).transport == "c10d" else ():
            values.fill_(torch.nan)
        loss.backward()
        torch._foreach_copy_(shards, before)
    assert_same_bits(gradients_of(model), expected)


@pytest.mark.ranks(4)
def test_two_sub_meshes_train_their_own_models_at_once():
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("job", "data"))
    model, batches = LanguageModel(seed=rank() // 2), token_batches(2)
    expected = reference.gradients(model, next_token_loss, batches, 2, 2)
    next_token_loss(shard(model, mesh=mesh["data"]), batches[rank() % 2]).backward()
    assert_same_bits(gradients_of(model), expected)


@pytest.mark.ranks(3)
def test_uneven_cuts_along_the_last_dimension_meet_the_contract():
    model, batches = LanguageModel(layers=1, tied=True), token_batches(6)
    state = copy.deepcopy(model.state_dict())
    expected = reference.gradients(model, next_token_loss, batches, dtype=torch.bfloat16)
    model = shard(LanguageModel(layers=1, tied=True, seed=1), shard_placement_fn=lambda _: Shard(-1), mp_policy=BF16)
    isoshard.set_gradient_reduce_sum(model)
    model.load_state_dict(state, assign=True)
    assert torch.equal(model.embed.weight.to_local(), state["embed.weight"].chunk(3, 1)[rank()])
    assert_same_bits(run_backwards(model, batches=batches), expected)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Parallel(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(20, 8), nn.ModuleList([Mlp(), Mlp()])
        plan = {
            "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "blocks.*.norm": SequenceParallel(),
            "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
            "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(self, mesh, plan)

    def forward(self, tokens):
        return self.blocks[1](self.blocks[0](self.embed(tokens)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_tensor_parallel_parameters_are_stored_and_trained_as_in_fsdp2(start, tmp_path):
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("dp", "tp"))
    stock = shard(Parallel(mesh["tp"]), fsdp, mesh=mesh["dp"])
    with torch.device(start):
        ours = Parallel(mesh["tp"])
    shard(ours, mesh=mesh["dp"])
    if start == "meta":
        ours.to_empty(device=device()).load_state_dict(weights_of(stock))
    for theirs, parameter in zip(stock.parameters(), ours.parameters(), strict=True):
        assert parameter.placements == theirs.placements and torch.equal(parameter.to_local(), theirs.to_local())
    for model in (stock, ours):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(2):
            optimizer.zero_grad()
            model(token_batches()[2 * step + rank() // 2] % 20).square().sum().backward()
            optimizer.step()
    assert_same_bits(gradients_of(ours), expected := gradients_of(stock))
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).double().norm()
    assert isoshard.clip_grad_norm_(ours.parameters(), 1.0) == norm.float()
    isoshard.save(tmp_path, ours)
    isoshard.load(tmp_path, fresh := shard(Parallel(mesh["tp"]), mesh=mesh["dp"], mp_policy=BF16))
    assert_same_bits(weights_of(fresh), weights_of(stock))
    # A new shape, since torch 2.10's own cache confuses two tables' masks.
    fresh(token_batches(rows=3)[0] % 20).float().square().sum().backward()
    assert not torch.equal(table := gradients_of(fresh)["embed.weight"], table.bfloat16().float())
    dist.barrier()
