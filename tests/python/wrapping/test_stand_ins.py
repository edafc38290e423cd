"""What a script keeps of a parameter, on it or on its autograd node, acts as in plain PyTorch or is refused."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.utils.dlpack import to_dlpack

import isoshard
import reference
from checks import assert_close, assert_same_bits, gradients_of, rank, ranks, run_backwards, weights_of, whole, wrap
from models import LanguageModel, Perceptron, feature_batches, next_token_loss, square_loss, token_batches

# float64 is a cast that loses nothing, so plain PyTorch is the reference for it too.
SET_UPS = [("full", None), ("zero2", torch.float64), ("replicate", None), ("replicate", torch.float64)]
every_set_up = pytest.mark.parametrize(("strategy", "dtype"), SET_UPS, ids=str)
two_ranks = pytest.mark.ranks(2, transports=["shm"])


def backward(model, step, is_plain, scale=lambda loss: loss, **options):
    batches = feature_batches(8)[2 * step : 2 * step + 2]
    for batch in batches if is_plain else [batches[rank()]]:
        scale(square_loss(model, batch)).backward(**options)


def clip(model, listed, is_plain):
    optimizer = torch.optim.SGD(listed, 0.1, momentum=0.5)
    for step in range(2):
        backward(model, step, is_plain)
        nn.utils.clip_grad_norm_(listed, 0.5)
        nn.utils.clip_grad_value_(listed, 0.05)
        optimizer.step()
        optimizer.zero_grad()


def unscale(model, listed, is_plain):
    optimizer, scaler = torch.optim.SGD(listed, 0.1), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(2):
        backward(model, step, is_plain, scaler.scale)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def update_by_hand(model, listed, is_plain):
    for step in range(2):
        backward(model, step, is_plain, inputs=listed[1:])
        with torch.no_grad():
            torch._foreach_add_(listed[2:], [p.grad for p in listed[2:]], alpha=-0.1)
            listed[1] -= 0.1 * listed[1].grad
        listed[0].data.mul_(0.5)
        for parameter in listed:
            parameter.grad = None


def average(model, listed, is_plain):
    clip(model, listed[:2], is_plain)
    means = copy.deepcopy(listed)
    listed[-1].requires_grad_(False)
    clip(model, listed, is_plain)
    with torch.no_grad():
        for mean, parameter in zip(means, listed, strict=True):
            parameter.copy_(mean.lerp_(parameter, 0.25) / whole(torch.linalg.vector_norm(parameter)).item())


def list_in_a_forward(model):
    listed = []
    hooks = [
        block[0].register_forward_hook(lambda layer, *_: listed.extend(layer.parameters())) for block in model.blocks
    ]
    with torch.no_grad():
        model(feature_batches(1)[0])
    for handle in hooks:
        handle.remove()
    return listed


@pytest.mark.devices("cpu")
@two_ranks
@every_set_up
@pytest.mark.parametrize("made", ["before wrapping", "in a forward"])
def test_a_list_that_was_made_early_acts_as_the_parameters(strategy, dtype, made):
    for train in (clip, unscale, update_by_hand, average):
        model, plain = Perceptron(), Perceptron()
        listed = list(model.parameters())
        wrap(model, strategy, dtype)
        train(model, listed if made == "before wrapping" else list_in_a_forward(model), False)
        train(plain, list(plain.parameters()), True)
        assert_close(weights_of(model), weights_of(plain), 1e-5)


@two_ranks
@pytest.mark.parametrize("how", ["evaluation", "unshard"])
def test_a_unit_that_is_gathered_after_a_backward_shows_its_gradients(how):
    model, plain = wrap(Perceptron(), dtype=None, units=[]), Perceptron()
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), 1)
        backward(each, 0, each is plain)
        with torch.no_grad():
            each.unshard() if how == "unshard" and each is model else each(feature_batches(1)[0])
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        optimizer.step()
        backward(each, 1, each is plain)
    assert_close(weights_of(model), weights_of(plain), 1e-6)
    assert_close(gradients_of(model), gradients_of(plain), 1e-5)


@two_ranks
def test_what_was_derived_from_a_whole_parameter_is_refused():
    model = Perceptron()
    listed, optimizer = list(model.parameters()), torch.optim.Adagrad(model.parameters())
    mean = listed[0].detach().clone()
    run_backwards(wrap(model, dtype=None), square_loss, feature_batches(2))
    with pytest.raises(RuntimeError, match="^isoshard: .* Make averages and other copies of it after wrapping"):
        mean.lerp_(listed[0], 0.5)
    with pytest.raises(RuntimeError, match="^isoshard: this optimizer has state"):
        optimizer.step()


@two_ranks
def test_an_early_list_does_not_hold_the_whole_weights():
    model = Perceptron()
    listed = list(model.parameters())
    memory = weakref.ref(listed[0].untyped_storage())
    wrap(model)
    gc.collect()
    assert memory() is None and listed[0].shape == (6, 6)


@two_ranks
@every_set_up
def test_attributes_and_keys_are_those_of_one_parameter(strategy, dtype):
    model, seen = Perceptron(), []
    layer = model.blocks[1][0]
    early = layer.weight
    early.before, early._private, table = 1, 2, {early: "early"}

    def look(layer, _):
        weight = layer.weight
        seen.append((weight.before, weight._private, weight.after, table[weight], layer.bias in table))
        weight.calls = getattr(weight, "calls", 0) + 1

    layer.register_forward_pre_hook(look)
    wrap(model, strategy, dtype).to(torch.float32)
    for step, holder in enumerate([layer.weight, early, layer.weight]):
        holder.after = step
        backward(model, step, False)
    assert seen == [(1, 2, step, "early", False) for step in range(3)]
    assert (layer.weight.calls, early.calls, table[layer.weight]) == (3, 3, "early")
    assert copy.deepcopy(layer.weight) not in table and whole(layer.weight == layer.weight.detach()).all()
    torch.save(layer.weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) not in table


@two_ranks
def test_stand_ins_compare_element_by_element():
    model, plain = Perceptron(), Perceptron()
    for each in (model, plain):
        each.blocks[0][0].weight.data[4, 1] = torch.nan
    early, expected = model.blocks[0][0].weight, plain.blocks[0][0].weight == plain.blocks[0][0].weight
    stored = wrap(model, dtype=None, units=[]).blocks[0][0].weight
    assert torch.equal((early == stored).full_tensor(), expected) and stored in {early} and [early] == [stored]
    model.unshard()
    gathered = model.blocks[0][0].weight
    for same in (early == gathered, gathered == stored):
        assert torch.equal(same, expected) and not same.all() and same.shape == (6, 6) and (~same).sum() == 1


def node_by_expanding(parameter):
    return parameter.expand_as(parameter).grad_fn.next_functions[0][0]


@two_ranks
@every_set_up
@pytest.mark.parametrize("when", ["after wrapping", "after a step", "in a forward"])
def test_hooks_on_the_accumulating_node_see_the_gradient(strategy, dtype, when):
    model, batches = wrap(LanguageModel(layers=1), strategy, dtype), token_batches(4)
    stored, nodes, totals, given = model.embed.weight, [], [], []

    def register(weight):
        def move_to_a_buffer(_, gradients):
            given.append(gradients[0].float())
            totals.append(weight.grad)
            weight.grad = None

        if not nodes:
            nodes.extend([node_by_expanding(weight), get_gradient_edge(weight).node])
            nodes[0].register_hook(move_to_a_buffer)
            nodes[1].register_prehook(lambda gradients: (2 * gradients[0],))

    if when == "after a step":
        run_backwards(model, batches=batches)
        model.zero_grad()
    if when == "in a forward":
        model.embed.register_forward_pre_hook(lambda table, _: register(table.weight))
    else:
        register(stored)
    for step in range(2):
        pair = batches[2 * step : 2 * step + 2]
        terms = [2 * reference.gradients(LanguageModel(layers=1), next_token_loss, [b])["embed.weight"] for b in pair]
        next_token_loss(model, pair[rank()]).backward()
        assert stored.grad is None and len(totals) == step + 1
        assert_close({"sum": whole(totals[-1]), "own": given[-1]}, {"sum": sum(terms), "own": terms[rank()]}, 1e-5)


@two_ranks
def test_hooks_on_a_node_that_is_left_behind_are_refused():
    model = Perceptron()
    node = node_by_expanding(model.blocks[0][0].weight)
    wrap(model)
    node.register_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="^isoshard: '0.weight' has a hook on the autograd node that it had before"):
        model(feature_batches(1)[0])
    model = wrap(Perceptron())
    node = node_by_expanding(model.blocks[0][0].weight)
    node.register_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="Couldn't swap") as raised:
        model.float()
    assert str(raised.value.__cause__).startswith("isoshard: converting a sharded parameter would lose the hooks")


@two_ranks
@every_set_up
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping", "in a forward"])
def test_every_kind_of_tensor_hook_runs_once_in_each_backward(strategy, dtype, when):
    model, calls, batches = Perceptron(), [], feature_batches(2)
    layer = model.blocks[1][0]

    def register(*_):
        if handle is not None:
            handle.remove()
        layer.weight.retain_grad()
        layer.weight.register_hook(lambda gradient: 3 * gradient)
        layer.weight.register_post_accumulate_grad_hook(lambda weight: calls.append(whole(weight.grad).clone()))
        register_multi_grad_hook([layer.weight, layer.bias], lambda both: calls.append(both[1].float()))

    handle = layer.register_forward_pre_hook(register) if when == "in a forward" else None
    if when == "before wrapping":
        register()
    wrap(model, strategy, dtype)
    if when == "after wrapping":
        register()
    own, total = (reference.gradients(Perceptron(), square_loss, part) for part in ([batches[rank()]], batches))
    for _ in range(2):
        model.zero_grad()
        calls.clear()
        run_backwards(model, square_loss, batches)
        assert_close(dict(enumerate(calls)), {0: own["blocks.1.0.bias"], 1: 3 * total["blocks.1.0.weight"]}, 1e-5)


@two_ranks
def test_hooks_from_a_forward_outlast_new_copies_or_are_refused():
    def train_around_a_change(register):
        model, calls = wrap(Perceptron(), dtype=None), []
        layer = model.blocks[1][0]
        with layer.register_forward_pre_hook(lambda *_: register(layer.weight, calls.append) and None):
            backward(model, 0, False)
        layer.bias.grad_dtype = torch.float32
        backward(model, 1, False)
        return len(calls)

    assert train_around_a_change(torch.Tensor.register_hook) == 2
    with pytest.raises(RuntimeError, match="^isoshard: a forward hooked the autograd node of '0.weight'"):
        train_around_a_change(lambda weight, hook: register_multi_grad_hook([weight], hook))


@pytest.mark.devices("cpu")
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("as_capsule", [False, True])
def test_a_dlpack_export_keeps_its_values(as_capsule):
    def export(tensor):
        return to_dlpack(tensor) if as_capsule else tensor

    model, kept = wrap(Perceptron(), dtype=None), []
    model.blocks[1][0].register_forward_hook(
        lambda layer, *_: kept.append(torch.from_dlpack(export(layer.bias.detach()[1:])))
    )
    run_backwards(model, square_loss, feature_batches(3 * ranks()))
    assert_same_bits(dict(enumerate(kept)), dict.fromkeys(range(3), Perceptron().blocks[1][0].bias[1:]))


@two_ranks
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_table_with_max_norm_runs_frozen_and_is_not_trained(strategy):
    model, plain, tokens = LanguageModel(layers=1), LanguageModel(layers=1), token_batches(2)[rank()]
    model.embed.max_norm = plain.embed.max_norm = 1.5
    with pytest.raises(RuntimeError, match="^isoshard: .*'embed.weight' is trained and has max_norm"):
        wrap(model, strategy, None)(tokens)
    model.embed.requires_grad_(False)
    assert torch.equal(model(tokens), plain(tokens))
    with torch.no_grad():  # What the error advises.
        table = isoshard.fully_shard(copy.deepcopy(plain.embed))
        table.weight.div_((table.weight.norm(dim=1, keepdim=True) / 1.5).clamp(min=1))
    assert_close({"": whole(table.weight)}, {"": plain.embed.weight.renorm(2, 0, 1.5)}, 1e-6)
