"""A gathered copy is never stale, a write to it counts once, and what is kept of it stays readable."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize

import reference
import simulator
from checks import STRATEGIES, assert_same_bits, device, rank, run_backwards, weights_of, wrap
from models import Perceptron, feature_batches, square_loss

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def before(layer, change):
    """Applies `change` to the layer's weight whenever it is about to run."""

    def hook(*_):
        change(layer.weight)

    layer.register_forward_pre_hook(hook)


def rebind(weight):
    weight.data = weight.data * 0.5


def through_the_local_tensor(weight):
    (weight.to_local() if hasattr(weight, "to_local") else weight).data.mul_(0.5)


WRITES = {
    "in place": lambda weight: weight.mul_(0.5),
    "data": lambda weight: weight.data.mul_(0.5),
    "rebind": rebind,
    "foreach": lambda weight: torch._foreach_mul_([weight], 0.5),
}


def assert_runs_like_plain(model, plain, prepare, steps=4):
    """`prepare` gives a model its hooks, which learn the step."""
    now = []
    for each in (model, plain):
        prepare(each, now)
    for step, batch in enumerate(feature_batches(steps)):
        now[:] = [step]
        ours, theirs = model(batch), plain(batch)
        assert_same_bits({"output": ours}, {"output": theirs})
        ours.sum().backward()
    assert_same_bits(weights_of(model), weights_of(plain))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("first_step", [0, 3])
def test_shards_that_change_during_a_forward_are_seen(write, first_step):
    if first_step and device() == simulator.DEVICE:
        pytest.skip("the write races with a gather whose result is dropped")

    def prepare(model, now):
        def change(*_):
            if now[0] >= first_step:
                with torch.no_grad():
                    WRITES[write](model.blocks[2][0].weight)

        model.blocks[0].register_forward_hook(change)

    assert_runs_like_plain(wrap(Perceptron(layers=5), dtype=None), Perceptron(layers=5), prepare, steps=5)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2)
def test_a_change_that_no_counter_shows_and_one_rank_makes_is_seen():
    def prepare(model, now):
        def change(*_):
            weight = model.blocks[2][0].weight
            if rank() == 0 or not hasattr(weight, "to_local"):
                (weight.to_local() if hasattr(weight, "to_local") else weight).detach().numpy()[0] += 1

        model.blocks[0].register_forward_hook(change)

    assert_runs_like_plain(wrap(Perceptron(layers=5), dtype=None), Perceptron(layers=5), prepare)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_such_a_change_that_begins_late_is_an_error_on_every_rank():
    model, batch = wrap(Perceptron(layers=5), dtype=None), feature_batches(1)[0]
    for _ in range(3):
        model(batch)
    if rank() == 0:
        model.blocks[0].register_forward_hook(lambda *_: through_the_local_tensor(model.blocks[2][0].weight))
    with pytest.raises(RuntimeError, match="rank 0 changed its shards of unit 'blocks.2'"), torch.no_grad():
        model(batch)


@pytest.mark.ranks(2)
def test_a_unit_that_was_unsharded_before_a_step_is_gathered_again():
    model, plain, batch = wrap(Perceptron(), "zero2", None), Perceptron(), feature_batches(1)[0]
    shards = list(model.parameters())
    model.blocks[1].unshard()
    for parameter in [*shards, *plain.parameters()]:
        parameter.data.mul_(0.5)
    assert torch.equal(model(batch), plain(batch))


@pytest.mark.ranks(2, transports=["shm"])
def test_a_module_never_shows_the_weights_from_before_a_step():
    model, batch = wrap(Perceptron(), "zero2", None), feature_batches(1)[0]
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), weights_of(model)
    gradients = run_backwards(model, square_loss, [batch] * 2)
    with torch.no_grad():
        model(batch)
    optimizer.step()
    assert_same_bits(weights_of(model), {name: before[name] - gradients[name] for name in before})


def test_a_copy_cannot_be_given_another_dtype():
    model = wrap(Perceptron())
    before(model.blocks[1][0], lambda weight: setattr(weight, "data", weight.data.half()))
    model.blocks[1][0].forward = lambda x: x
    with pytest.raises(RuntimeError, match="'0.weight' was changed in place while it was gathered, from bfloat16"):
        model(feature_batches(1)[0])


def test_a_shard_whose_memory_was_freed_is_not_read():
    model = wrap(Perceptron(), dtype=None)
    model.blocks[1][0].weight.detach().to_local().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="the memory of '0.weight' has been freed"):
        model(feature_batches(1)[0])


@pytest.mark.ranks(3)
@every_strategy
@pytest.mark.parametrize("write", [*WRITES, "a view's data"])
def test_a_write_to_the_gathered_copy_counts_once_and_lasts(strategy, write):
    def prepare(model, now):
        @torch.no_grad()
        def take_turns(weight):
            for turn in range(3):
                if turn == rank():
                    WRITES.get(write, lambda weight: weight[1:4].data.mul_(0.5))(weight)
                dist.barrier()

        before(model.blocks[1][0], take_turns)

    assert_runs_like_plain(wrap(Perceptron(), strategy, None), Perceptron(), prepare)


@pytest.mark.ranks(2)
@every_strategy
def test_a_mask_on_a_cast_copy_leaves_the_other_elements_unrounded(strategy):
    model, plain = wrap(Perceptron(), strategy), Perceptron()
    before(model.blocks[1][0], lambda weight: weight.data[4].zero_())
    plain.blocks[1][0].weight.data[4] = 0
    batches = [batch.bfloat16() for batch in feature_batches(2)]
    expected = reference.gradients(plain, square_loss, batches, dtype=torch.bfloat16)
    assert_same_bits(run_backwards(model, square_loss, batches), expected)
    assert_same_bits(weights_of(model), weights_of(plain))


@pytest.mark.ranks(2)
@every_strategy
def test_an_older_copy_never_undoes_a_write_to_the_stored_values(strategy):
    model = wrap(Perceptron(), strategy)
    stored = model.blocks[1][0].weight.detach()
    stored = stored if strategy == "replicate" else stored.to_local()
    before(model.blocks[1][0], lambda _: stored[:].data.mul_(0.5))
    for batch in feature_batches(2):
        model(batch).sum().backward()
    assert torch.equal(weights_of(model)["blocks.1.0.weight"], Perceptron().blocks[1][0].weight / 4)


@pytest.mark.ranks(2)
def test_a_shard_that_outlives_its_model_still_takes_new_data():
    weight = wrap(Perceptron()).blocks[1][0].weight
    gc.collect()
    rebind(weight)
    assert torch.equal(weight.full_tensor(), Perceptron().blocks[1][0].weight / 2)


def mask(weight):
    weight.data *= (torch.arange(6) % 2).to(weight.dtype)


def clear_rows(weight):
    weight.data[torch.tensor([True, False] * 3)] = 0
    weight[1, 2:] = 0


SMALL_WRITES = [
    lambda weight: weight.mul_(0.999),
    lambda weight: weight.data.add_(1e-5).clamp_(-0.3, 0.3),
    lambda weight: weight[1:4].data.lerp_(torch.ones(6, dtype=weight.dtype), 1e-4),
    lambda weight: weight.T[2].div_(1.001),
    lambda weight: weight.add_(weight, alpha=-0.001),
    lambda weight: weight.set_(weight.clone()),  # As an RNN's flatten_parameters does.
    mask,
    clear_rows,
]


@pytest.mark.ranks(3, transports=["shm"])
@every_strategy
def test_a_write_to_a_cast_copy_is_made_in_the_stored_dtype(strategy):
    for write in SMALL_WRITES:
        model, plain = wrap(Perceptron(), strategy), Perceptron()
        for each in (model, plain):
            before(each.blocks[1][0], torch.no_grad()(write))
            for batch in feature_batches(4):
                each(batch).sum().backward()
        assert_same_bits(weights_of(model), weights_of(plain))


LOSSY_WRITES = [
    (0, lambda weight: weight.copy_(weight * 0.999)),
    (0, lambda weight: weight.mul_(0.5).renorm_(2, 0, 0.1)),
    (0, lambda weight: weight.mul_(0.5)[:].data.sin_()),
    (0, rebind),
    (0, lambda weight: weight[:].data.sin_()),
    (2, lambda weight: weight.mul_(0.999)),
]


@pytest.mark.ranks(2, transports=["shm"])
@every_strategy
def test_a_write_that_a_cast_copy_would_round_is_refused(strategy):
    for first_step, write in LOSSY_WRITES:
        model, batch = wrap(Perceptron(), strategy), feature_batches(1)[0]
        for _ in range(first_step):
            model(batch).sum().backward()
        before(model.blocks[1][0], torch.no_grad()(write))
        with pytest.raises(RuntimeError, match="^isoshard: .*'0.weight' was changed .* cast to bfloat16.*overrides"):
            model(batch)
        assert_same_bits(weights_of(model), weights_of(Perceptron()))


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_a_write_that_moves_no_counter_lasts_even_if_it_begins_late():
    def prepare(model, now):
        before(model.blocks[1][0], lambda weight: now[0] >= 3 and weight[1:5].data.mul_(0.5))

    assert_runs_like_plain(wrap(Perceptron(), dtype=None), Perceptron(), prepare, steps=5)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_such_a_write_lasts_if_it_is_made_between_forwards():
    model, plain, batch = wrap(Perceptron(), "zero2", None), Perceptron(), feature_batches(1)[0]
    for each in (model, plain):
        each(batch)
        each.blocks[0][0].weight[:].data.mul_(0.5)
    assert torch.equal(model(batch), plain(batch))


@pytest.mark.devices(simulator.DEVICE)
@pytest.mark.ranks(1)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("target", ["a copy", "a prefetched shard", "an unsharded shard", "a copy between forwards"])
def test_such_a_write_that_begins_late_fails_on_the_device(target, dtype):
    model, batch = wrap(Perceptron(layers=5), dtype=dtype), feature_batches(1)[0]
    shard = model.blocks[2][0].weight
    for _ in range(3):
        model(batch).sum().backward()
    if target == "a copy":
        before(model.blocks[2][0], lambda weight: weight[:].data.mul_(0.5))
    elif target == "a prefetched shard":
        model.blocks[0].register_forward_hook(lambda *_: through_the_local_tensor(shard))
    else:
        model.blocks[2].unshard()
        through_the_local_tensor(shard if target == "an unsharded shard" else model.blocks[2][0].weight[:])
    with pytest.raises(RuntimeError, match=r"^isoshard: in unit 'blocks.2', a custom kernel .* its own .data"):
        model(batch)


@pytest.mark.devices(simulator.DEVICE, "cuda")
@pytest.mark.ranks(2)
def test_a_unit_that_always_ends_its_forward_with_such_a_write_to_its_shard_trains_on_a_device():
    model, plain, batch = wrap(Perceptron(layers=5), dtype=None), Perceptron(layers=5), feature_batches(1)[0]
    for layer in (model.blocks[2][0], plain.blocks[2][0]):
        layer.register_forward_hook(lambda *_, shard=layer.weight: through_the_local_tensor(shard))
    with torch.no_grad():
        for _ in range(4):
            assert torch.equal(model(batch), plain(batch))


@pytest.mark.devices(simulator.DEVICE, "cuda")
@pytest.mark.ranks(2)
def test_such_a_write_to_a_shard_is_seen_on_a_device_if_the_first_forward_makes_it():
    def prepare(model, now):
        model.blocks[0].register_forward_hook(lambda *_: through_the_local_tensor(model.blocks[2][0].weight))

    assert_runs_like_plain(wrap(Perceptron(layers=5), dtype=None), Perceptron(layers=5), prepare)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_such_a_write_to_a_shard_is_seen_after_unshard():
    model, plain, batch = wrap(Perceptron(), "zero2", None), Perceptron(), feature_batches(1)[0]
    shard = model.blocks[1][0].weight
    model.blocks[1].unshard()
    for weight in (shard, plain.blocks[1][0].weight):
        through_the_local_tensor(weight)
    assert torch.equal(model(batch), plain(batch))


@pytest.mark.ranks(2)
def test_writes_that_differ_between_ranks_are_an_error():
    model = wrap(Perceptron(), dtype=None)
    before(model.blocks[1][0], lambda weight: weight.data.add_(rank()))
    with pytest.raises(RuntimeError, match="unit 'blocks.1' were changed in place .* in different ways"):
        model(feature_batches(1)[0])


@pytest.mark.ranks(2, transports=["shm"])
def test_a_write_to_a_copy_that_stayed_gathered_lasts_unless_the_shards_changed_too():
    model, plain = wrap(Perceptron(), "zero2", None), Perceptron()
    shards, batch = list(model.parameters()), feature_batches(1)[0]
    with torch.no_grad():
        for each in (model, plain):
            each(batch)
            each.blocks[0][0].bias.clamp_(min=0)
        assert torch.equal(model.state_dict()["blocks.0.0.bias"].full_tensor(), plain.blocks[0][0].bias)
        model(batch)
        model.blocks[0][0].bias.add_(1)
        shards[0].add_(1)
        with pytest.raises(RuntimeError, match="the stored parameters were changed too"):
            model(batch)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(1, 2)
@every_strategy
def test_a_numpy_view_keeps_its_values(strategy):
    model, kept = wrap(Perceptron(), strategy, torch.float16), []
    if rank() == 0:
        model.blocks[1][0].register_forward_hook(lambda layer, *_: kept.append(layer.weight[1:].detach().numpy()))
    batches = [batch.half() for batch in feature_batches(6)]
    expected = reference.gradients(Perceptron(), square_loss, batches, dtype=torch.float16)
    assert_same_bits(run_backwards(model, square_loss, batches), expected)
    assert all(torch.equal(torch.from_numpy(array), Perceptron().blocks[1][0].weight[1:].half()) for array in kept)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("lasts", [False, True])
def test_a_parametrization_can_be_registered_during_a_forward(strategy, lasts):
    def prepare(model):
        def register(block, inputs):
            if not parametrize.is_parametrized(block[0]):
                parametrize.register_parametrization(block[0], "weight", Doubled())

        def remove(block, *_):
            parametrize.remove_parametrizations(block[0], "weight", leave_parametrized=False)

        model.blocks[1].register_forward_pre_hook(register)
        if not lasts:
            model.blocks[1].register_forward_hook(remove)
        return model

    plain, batches = prepare(Perceptron()), feature_batches(4)
    for batch in batches:
        square_loss(plain, batch).backward()
    actual = run_backwards(prepare(wrap(Perceptron(), strategy, None)), square_loss, batches)
    assert_same_bits(actual, {name: parameter.grad for name, parameter in plain.named_parameters()})


class Transposed(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(6, 6)
        self.register_buffer("table", torch.randn(6, 6).T)

    def forward(self, x):
        return super().forward(x) @ self.table


@pytest.mark.ranks(2)
def test_copying_a_transposed_buffer_does_not_spoil_an_earlier_forward():
    def loss_of(model, x):
        return square_loss(model, x) + square_loss(model, x + 1)

    expected = reference.gradients(Transposed(), loss_of, feature_batches(2))
    assert_same_bits(run_backwards(wrap(Transposed(), "replicate", None), loss_of, feature_batches(2)), expected)


@pytest.mark.ranks(2, transports=["shm"])
def test_data_can_be_swapped_out_of_a_shard_and_back():
    model, batch = wrap(Perceptron(), dtype=None), feature_batches(1)[0]
    originals = [parameter.data for parameter in model.parameters()]
    for parameter, other in zip(model.parameters(), Perceptron(seed=1).parameters(), strict=True):
        parameter.data = other.data
    assert torch.equal(model(batch), Perceptron(seed=1)(batch))
    for parameter, original in zip(model.parameters(), originals, strict=True):
        parameter.data = original
    assert torch.equal(model(batch), Perceptron()(batch))
    with pytest.raises(RuntimeError, match=r"shape \[6, 6\] was given .data of shape \[3, 6\]"):
        model.blocks[0][0].weight.data = torch.ones(3, 6)
