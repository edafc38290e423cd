"""Users load, replace, cast and freeze parameters after wrapping. The next step must see it."""

import pytest
import torch
from torch import nn

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, device, rank, run_backwards, weights_of, wrap
from models import VOCABULARY, LanguageModel, Perceptron, feature_batches, next_token_loss, token_batches

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def assert_trains_like(model, plain, dtype=torch.bfloat16):
    model.zero_grad()
    count = torch.distributed.get_world_size()
    expected = reference.gradients(plain, next_token_loss, token_batches(), count, dtype=dtype)
    assert_same_bits(run_backwards(model), expected)


def write_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)


def assign_a_whole_parameter(model):
    model.blocks[1].up.weight = nn.Parameter(torch.linspace(-1, 1, 37 * 22).view(37, 22))


def load_by_assignment(model):
    model.load_state_dict(LanguageModel(seed=5).state_dict(), assign=True)


def load_in_place(model):
    model.load_state_dict(LanguageModel(seed=5).state_dict())


def replace_a_module(model):
    torch.manual_seed(3)
    model.head = nn.Linear(22, VOCABULARY)


def tie_two_weights(model):
    model.head.weight = model.embed.weight


def freeze_some(model):
    model.blocks[0].requires_grad_(False)
    model.blocks[2].up.requires_grad_(False)
    model.embed.requires_grad_(False)


def cast_everything(model):
    model.zero_grad()
    model.to(torch.bfloat16)


def cast_one_layer(model):
    model.zero_grad()
    model.blocks[0].up.to(torch.float16)


CHANGES = [
    write_through_data,
    assign_a_whole_parameter,
    load_by_assignment,
    load_in_place,
    replace_a_module,
    tie_two_weights,
    freeze_some,
    cast_everything,
    cast_one_layer,
]


@pytest.mark.ranks(3)
@every_strategy
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sampled(2)
def test_the_next_step_sees_the_change(strategy, change):
    model, plain = wrap(LanguageModel(), strategy), LanguageModel()
    run_backwards(model)
    change(model)
    change(plain)
    assert_trains_like(model, plain)


@pytest.mark.ranks(2)
@every_strategy
def test_freezing_and_unfreezing_between_steps(strategy):
    model, plain = LanguageModel(), LanguageModel()
    freeze_some(model)
    wrap(model, strategy)
    for is_frozen in (True, False, True, False):
        with torch.no_grad():
            model(token_batches()[0])  # Leaves ZeRO-2 units gathered.
        for each in (model, plain):
            each.requires_grad_(True)
            if is_frozen:
                freeze_some(each)
        assert_trains_like(model, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_unit_left_gathered_by_evaluation_is_not_stale_after_a_step(mode):
    model, plain = wrap(LanguageModel(), "zero2"), LanguageModel()
    held = nn.ParameterList(model.parameters())
    with mode():
        model(token_batches()[0])
    write_through_data(held)
    write_through_data(plain)
    assert_trains_like(model, plain)


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("made", ["before wrapping", "after a replacement", "while gathered"])
def test_an_optimizer_that_holds_stand_ins_trains_the_shards(made):
    model = LanguageModel()
    parameters = list(model.parameters())
    wrap(model, "zero2")
    if made == "after a replacement":
        assign_a_whole_parameter(model)
    if made == "while gathered":
        model(token_batches()[0])
    optimizer = torch.optim.SGD(parameters if made == "before wrapping" else model.parameters(), lr=1)
    gradients, before = run_backwards(model), weights_of(model)
    optimizer.step()
    assert_same_bits(weights_of(model), {name: before[name] - gradients[name] for name in before})


@pytest.mark.ranks(3)
@every_strategy
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_from_the_meta_device_keeps_its_ties(strategy, assign):
    with torch.device("meta"):
        model = LanguageModel(tied=True)
    wrap(model, strategy)
    with pytest.raises(RuntimeError, match="on meta.*to_empty"):
        model(token_batches()[0])
    if not assign:
        model.to_empty(device=device())
    source = wrap(LanguageModel(tied=True, seed=5), strategy)
    model.load_state_dict(source.state_dict(), assign=assign)
    assert model.head.weight is model.embed.weight
    assert_trains_like(model, LanguageModel(tied=True, seed=5))


@pytest.mark.ranks(2)
def test_replicas_initialised_after_wrapping_start_from_rank_0():
    with torch.device("meta"):
        model = LanguageModel()
    wrap(model, "replicate").to_empty(device=device()).load_state_dict(LanguageModel(seed=rank()).state_dict())
    assert_trains_like(model, LanguageModel(seed=0))


@pytest.mark.ranks(2, transports=["shm"])
def test_state_dict_reshards_and_shares_storage_with_the_shards():
    model = wrap(LanguageModel(), "zero2")
    model(token_batches()[0])
    assert type(model.head.weight) is nn.Parameter
    model.state_dict()["head.weight"].zero_()
    assert isoshard.stats(model).gathered_bytes == 0
    assert not weights_of(model)["head.weight"].any()


@pytest.mark.ranks(2, transports=["shm"])
def test_ignored_parameters_are_left_alone():
    model, plain = LanguageModel(), LanguageModel()
    isoshard.fully_shard(model, ignored_params={model.head.weight})
    for each in (model, plain):
        next_token_loss(each, token_batches()[rank()]).backward()
    assert torch.equal(model.head.weight.grad, plain.head.weight.grad)


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_model_that_was_compiled_before_wrapping_is_gathered_and_cast(strategy):
    model, batch = Perceptron(), feature_batches(1)[0]
    compiled = torch.compile(model, backend="eager")
    wrap(model, strategy, units=[])
    assert_same_bits({"output": compiled(batch)}, {"output": Perceptron().bfloat16()(batch.bfloat16())})
