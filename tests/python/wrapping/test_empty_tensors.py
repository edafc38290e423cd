"""What `to_empty` left unfilled is an error at the first forward, and no way of filling it is."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

import isoshard
from checks import assert_same_bits, device, rank, weights_of, wrap

on_both = pytest.mark.devices("cpu", "simulated", "cuda")


class Net(nn.Module):
    """Its buffers hold what could be mistaken for empty memory."""

    def __init__(self, width=4):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(width, 5), nn.Linear(5, 1)])
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("mask", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("codes", torch.full([9], 255, dtype=torch.uint8))
        self.register_buffer("lowest", torch.full([2], torch.nan, dtype=torch.bfloat16))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x)) * self.scale


def source(width=4):
    torch.manual_seed(0)
    return Net(width)


def on_meta(width=4):
    with torch.device("meta"):
        return Net(width)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def blocks_alone(model):
    for block in model.blocks:
        isoshard.fully_shard(block)
    return model


def one_by_one(model):
    for module in model.modules():
        module.to_empty(device=device(), recurse=False)
    return model


EMPTIED = {
    "sharded": lambda: wrap(on_meta(), dtype=None).to_empty(device=device()),
    "replicated": lambda: wrap(on_meta(), "replicate", None).to_empty(device=device()),
    "before sharding": lambda: wrap(on_meta().to_empty(device=device()), dtype=None),
    "before replicating": lambda: wrap(on_meta().to_empty(device=device()), "replicate", None),
    "with no wrapped root": lambda: blocks_alone(on_meta()).to_empty(device=device()),
    "a module at a time": lambda: one_by_one(wrap(on_meta(), dtype=None)),
}


@on_both
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("how", EMPTIED)
def test_each_tensor_that_nothing_filled_is_named_on_every_rank(how):
    state, x = source().state_dict(), torch.ones(1, 4)
    for name in state:
        model = EMPTIED[how]()
        model.load_state_dict({key: value for key, value in state.items() if key != name}, strict=False)
        with pytest.raises(RuntimeError, match=f"^isoshard: '{name}' of 'Net' still holds what to_empty left"):
            model(x)
    model.load_state_dict(state)
    assert torch.equal(model(x), source()(x))


@on_both
@pytest.mark.ranks(2, transports=["shm"])
def test_a_part_a_cast_a_large_parameter_and_a_second_emptying_are_seen_too():
    x, message = torch.ones(1, 4), "'blocks.0.weight'.* still holds what to_empty left in it"
    model, state = EMPTIED["sharded"](), source().state_dict()
    model.load_state_dict({key: value for key, value in state.items() if key != "blocks.0.weight"}, strict=False)
    with torch.no_grad():
        model.blocks[0].weight[:4].zero_()
        with pytest.raises(RuntimeError, match=f"{message} on rank 1"):
            model(x)
    model.load_state_dict(state)
    model(x).sum().backward()
    model.blocks[0].to_empty(device=device())
    with pytest.raises(RuntimeError, match=message):
        model(x)

    with pytest.raises(RuntimeError, match="'scale' .and 8 more."):
        EMPTIED["sharded"]().to(torch.float64)(x.double())

    large = isoshard.fully_shard(nn.Linear(1 << 18, 4, False, "meta").to_empty(device=device()))
    local(large.weight.detach())[-1 if rank() else 0].zero_()
    with pytest.raises(RuntimeError, match="'weight' of 'Linear' still holds"):
        large(torch.ones(1 << 18))


def through(reach):
    def fill(model, filled, _):
        for target, values in zip(*(m.state_dict(keep_vars=True).values() for m in (model, filled)), strict=True):
            reach(target, values.detach())

    return fill


def by_dcp(model, filled, folder):
    dcp.save(filled.state_dict(), checkpoint_id=folder)
    dcp.load(model.state_dict(), checkpoint_id=folder)


def by_isoshard(model, filled, folder):
    isoshard.save(folder, filled)
    isoshard.load(folder, model)


def in_full(model, *_):
    with isoshard.full_parameters(model, write_back=True):
        for target, values in zip(
            [*model.parameters(), *model.buffers()], [*source().parameters(), *source().buffers()], strict=True
        ):
            target.data.copy_(values)


FILLS = {
    "assign": lambda model, filled, _: model.load_state_dict(filled.state_dict(), assign=True),
    "data": through(lambda target, values: target.data.copy_(values)),
    "new data": through(lambda target, values: setattr(target, "data", values.clone())),
    "local": through(lambda target, values: local(target).data.copy_(local(values))),
    "dcp": by_dcp,
    "isoshard": by_isoshard,
    "full_parameters": in_full,
}


@on_both
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("how", ["sharded", "replicated"])
def test_no_way_of_filling_is_an_error(how, tmp_path):
    filled, x = wrap(source(), "full" if how == "sharded" else "replicate", None), torch.ones(1, 4)
    for name, fill in FILLS.items():
        fill(model := EMPTIED[how](), filled, tmp_path / name)
        assert torch.equal(model(x), source()(x)), name


@on_both
@pytest.mark.ranks(2, transports=["shm"])
def test_rank_0_may_fill_a_replicated_model_for_all_and_evaluate_it_alone():
    model, x = EMPTIED["replicated"](), torch.ones(1, 4)
    if rank() == 0:
        model.load_state_dict(source().state_dict())
        with torch.no_grad():
            model(x)
    assert torch.equal(model(x), source()(x))
    assert_same_bits(weights_of(model), weights_of(source()))


@pytest.mark.ranks(1)
def test_a_scripts_function_mode_sees_nothing_of_the_check():
    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    model, seen = isoshard.fully_shard(nn.Linear(4, 5, device="meta")).to_empty(device=device()), []
    model.reset_parameters()
    with Recording():
        model(torch.ones(1, 4))
    assert "linear" in seen and "isnan" not in seen


@on_both
@pytest.mark.ranks(2, transports=["shm"])
def test_local_shards_that_were_drawn_from_one_seed_are_refused():
    def drawn(seed, fill=nn.init.normal_, rows=5):
        model = isoshard.fully_shard(nn.Linear(4, rows, False, "meta")).to_empty(device=device())
        torch.manual_seed(seed)
        with torch.no_grad():
            fill(model.weight.to_local())
        return model

    for fill in (lambda local: nn.init.orthogonal_(local), lambda local: local.exponential_()):
        with pytest.raises(RuntimeError, match="with the same random numbers"):
            drawn(0, fill, rows=6)(torch.ones(1, 4))
    x, model = torch.ones(1, 4), drawn(0)
    with pytest.raises(RuntimeError, match="shards of 'weight' of 'Linear' with the same random numbers"):
        model(x)
    model.load_state_dict({"weight": source().blocks[0].weight.detach()})
    assert torch.equal(model(x), x @ source().blocks[0].weight.T)
    assert len(drawn(rank())(x).unique()) == 5
