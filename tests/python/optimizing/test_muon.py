"""Muon gives one process's bits under any sharding, and torch's result to rounding."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import isoshard
from checks import assert_close, assert_same_bits, device, rank, weights_of, whole

# Wide, tall, with one row, with one column, with fewer rows than ranks, and stacks.
SHAPES = [(7, 19), (33, 5), (1, 9), (6, 1), (2, 70), (5, 6, 11), (1, 9, 4)]


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device())


def matrices(shapes=SHAPES, dtype=torch.float32):
    model = nn.Module()
    for index, shape in enumerate(shapes):
        model.register_parameter(f"w{index}", nn.Parameter(drawn(shape, index).to(dtype)))
    return model


def take_steps(model, optimizer, steps=range(3)):
    for step in steps:
        for index, parameter in enumerate(model.parameters()):
            gradient = drawn(parameter.shape, 100 * step + index + 50).to(parameter.dtype)
            if isinstance(parameter, DTensor):
                gradient = distribute_tensor(gradient, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.grad = None if (step, index) == (1, 0) else gradient
        optimizer.step()
    return weights_of(model)


def after_steps(model, kind=isoshard.Muon, **options):
    return take_steps(model, kind(model.parameters(), lr=0.1, **options))


WRAPPINGS = {
    "rows": isoshard.fully_shard,
    "columns": lambda model: isoshard.fully_shard(model, shard_placement_fn=lambda p: Shard(p.ndim - 1)),
    "second dimension": lambda model: isoshard.fully_shard(model, shard_placement_fn=lambda p: Shard(1)),
    "replicated": isoshard.replicate,
}


@pytest.mark.ranks(1, 2, 3, 4)
def test_it_equals_one_process_bit_for_bit():
    for dtype in (torch.float32, torch.bfloat16):
        expected = after_steps(matrices(dtype=dtype))
        for wrap in WRAPPINGS.values():
            assert_same_bits(after_steps(wrap(matrices(dtype=dtype))), expected)


@pytest.mark.ranks(4, transports=["c10d"])
def test_on_replicas_of_shards_and_on_stock_fsdp2s_shards():
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("replicate", "shard"))
    expected = after_steps(matrices())
    assert_same_bits(after_steps(isoshard.fully_shard(matrices(), mesh=mesh)), expected)
    assert_same_bits(after_steps(torch.distributed.fsdp.fully_shard(matrices(), mesh=mesh["shard"])), expected)


@pytest.mark.ranks(4, transports=["c10d"])
def test_a_matrix_that_is_also_tensor_parallel():
    mesh, shapes = init_device_mesh(device(), (2, 2), mesh_dim_names=("dp", "tp")), [(8, 6), (4, 10)]
    model = matrices(shapes)
    for dim, (name, parameter) in enumerate(list(model.named_parameters())):
        setattr(model, name, nn.Parameter(distribute_tensor(parameter.detach(), mesh["tp"], [Shard(dim)])))
    assert_same_bits(after_steps(isoshard.fully_shard(model, mesh=mesh["dp"])), after_steps(matrices(shapes)))


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.5, "weight_decay": 0.3}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 2}],
    ids=str,
)
def test_its_updates_agree_with_torchs_to_rounding(options):
    start = weights_of(matrices(SHAPES[:5]))
    ours, torchs = (after_steps(matrices(SHAPES[:5]), kind, **options) for kind in (isoshard.Muon, torch.optim.Muon))
    # The iteration runs in bf16, so a last bit of the momentum can become one of its own.
    assert_close(*({name: each[name] - start[name] for name in start} for each in (ours, torchs)), 2**-6)


def test_a_stack_is_its_matrices_each_by_itself():
    stack = nn.Parameter(drawn((3, 6, 11), 0))
    each = [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    stack.grad = drawn(stack.shape, 1) * torch.tensor([1, 100, 0])[:, None, None]
    for matrix, gradient in zip(each, stack.grad, strict=True):
        matrix.grad = gradient.clone()
    isoshard.Muon([stack, *each], lr=0.1).step()
    assert torch.equal(stack, torch.stack(each)) and stack.isfinite().all()


def test_its_state_is_torchs():
    model = matrices(SHAPES[:2])
    ours, torchs = isoshard.Muon(model.parameters(), lr=0.1), torch.optim.Muon(model.parameters())
    take_steps(model, ours)
    assert ours.defaults == torchs.defaults | {"lr": 0.1}
    torchs.load_state_dict(copy.deepcopy(ours.state_dict()))
    twin = copy.deepcopy(model)
    ours.param_groups[0]["params"], ours.state = list(twin.parameters()), type(ours.state)(dict)
    ours.load_state_dict(copy.deepcopy(torchs.state_dict()))
    assert_close(take_steps(twin, ours, [3]), take_steps(model, torchs, [3]), 2**-8)


@pytest.mark.ranks(3, transports=["shm"])
def test_it_resumes_from_a_checkpoint(tmp_path):
    for steps, act in (([0], None), ([1, 2], isoshard.load)):
        model = isoshard.fully_shard(matrices())
        optimizer = isoshard.Muon(model.parameters(), lr=0.1)
        if act:
            act(tmp_path / "saved", model, optimizer)
        weights = take_steps(model, optimizer, steps)
        isoshard.save(tmp_path / "saved", model, optimizer)
    assert_same_bits(weights, after_steps(matrices()))


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["c10d"])
def test_transfers_are_batched_and_the_work_is_shared():
    model = isoshard.fully_shard(matrices([(8, 8)] * 20))
    optimizer, before = isoshard.Muon(model.parameters(), ns_steps=1), isoshard.stats(model).transfers
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert isoshard.stats(model).transfers - before <= 3
    assert sum(event.name == "aten::addmm" for event in profile.events()) == 2 * 10


@pytest.mark.ranks(2, transports=["shm"])
def test_ranks_with_other_gradients_all_stop_and_nothing_changes():
    model = isoshard.fully_shard(matrices())
    optimizer, before = isoshard.Muon(model.parameters()), weights_of(model)
    for parameter in list(model.parameters())[rank() :]:
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(RuntimeError, match="Muon's step"):
        optimizer.step()
    assert_same_bits(weights_of(model), before)
    assert not whole(optimizer.state[model.w1]["momentum_buffer"]).any()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3,), {}, "another optimizer"),
        ((3, 3, 3, 3), {}, "another optimizer"),
        ((3, 3), {"lr": -1}, "lr is -1"),
        ((3, 3), {"ns_steps": 100}, "up to 99"),
        ((3, 3), {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
    ],
)
def test_bad_arguments_are_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        isoshard.Muon([nn.Parameter(torch.ones(shape))], **options)
