"""What real models do in a forward and a backward."""

import copy
import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import isoshard
import reference
from checks import (
    STRATEGIES,
    assert_meets_contract,
    assert_same_bits,
    gradients_of,
    rank,
    ranks,
    relative_error,
    run_backwards,
    wrap,
)
from models import LanguageModel, Layer, next_token_loss, token_batches

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


class Variant(LanguageModel):
    def __init__(self, body, **options):
        super().__init__(**options)
        self.body = body

    def run_blocks(self, x):
        return self.body(self.blocks, x)


def checkpoint_each(blocks, x, **options):
    for block in blocks:
        x = checkpoint(block, x, **options)
    return x


def checkpoint_pair(blocks, x, **options):
    return blocks[2](checkpoint(lambda y: blocks[1](blocks[0](y)), x, **options))


def checkpoint_nested(blocks, x, **options):
    return checkpoint(lambda y: checkpoint_each(blocks, y, **options), x, **options)


def keep_products(blocks, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint_each(blocks, x, use_reentrant=False, context_fn=contexts)


def called_twice(blocks, x):
    return blocks[0](blocks[1](blocks[0](x)))


def cross_attention(blocks, x):
    memory = blocks[0](x)
    return blocks[2](blocks[1](x, memory), memory=memory) + memory


def output_changed_in_place(blocks, x):
    return blocks[1](blocks[0](x).mul_(2)).relu_()


def no_input_needs_a_gradient(blocks, x):
    return blocks[1](blocks[0](x.detach())) + x


def with_and_without_gradients(blocks, x):
    y = blocks[0](x)
    with torch.no_grad():
        target = blocks[0](blocks[1](x))
    return blocks[1](y) * target


BODIES = {
    **{
        f"{body.__name__}-{'reentrant' if reentrant else 'plain'}": functools.partial(body, use_reentrant=reentrant)
        for body in (checkpoint_each, checkpoint_pair, checkpoint_nested)
        for reentrant in (False, True)
    },
    **{
        body.__name__: body
        for body in (
            keep_products,
            called_twice,
            cross_attention,
            output_changed_in_place,
            no_input_needs_a_gradient,
            with_and_without_gradients,
        )
    },
}


@pytest.mark.ranks(3)
@every_strategy
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.sampled(4)
def test_the_contract_holds_with_one_exchange_a_unit(strategy, body):
    model = assert_meets_contract(Variant(BODIES[body]), strategy)
    used = [block for block in model.blocks if block.up.weight.grad is not None]
    assert isoshard.stats(model).exchanges == (len(used) + 1) * len(token_batches()) // ranks()


class CheckpointedLayer(Layer):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.ranks(3)
@every_strategy
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_unit(strategy, reentrant):
    model = LanguageModel()
    model.blocks = nn.ModuleList(CheckpointedLayer(reentrant) for _ in range(2))
    assert_meets_contract(model, strategy)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap_first", [False, True])
def test_checkpoint_wrappers_go_on_before_or_after(wrap_first):
    model = wrap(LanguageModel()) if wrap_first else LanguageModel()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches(), dtype=torch.bfloat16)
    assert_same_bits(run_backwards(model if wrap_first else wrap(model)), expected)


@pytest.mark.ranks(2)
@every_strategy
def test_a_unit_under_two_reentrant_checkpoints_exchanges_once(strategy):
    def body(blocks, x):
        return checkpoint_each([blocks[0], blocks[1], blocks[0], blocks[2]], x, use_reentrant=True)

    batches = token_batches(ranks())
    model = wrap(Variant(body), strategy, None)
    actual, expected = (
        run_backwards(model, batches=batches),
        reference.gradients(Variant(body), next_token_loss, batches),
    )
    assert isoshard.stats(model).exchanges == 4
    assert_same_bits(actual, expected)


class Experts(nn.Module):
    """A micro-batch uses one expert, and no micro-batch uses the last."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(22, 22) for _ in range(4))

    def forward(self, x):
        return x + self.experts[int(x.float().abs().sum() * 64) % 3](x)


@pytest.mark.ranks(2, 4)
@every_strategy
def test_parameters_that_only_some_ranks_use(strategy):
    model = LanguageModel()
    model.blocks = nn.ModuleList(Experts() for _ in range(3))
    assert assert_meets_contract(model, strategy).blocks[0].experts[3].weight.grad is None


class LeavesALoss(Layer):
    def forward(self, x):
        output = super().forward(x)
        self.extra_loss = self.up(x).float().square().mean()
        return output


@pytest.mark.ranks(2)
@every_strategy
def test_a_loss_that_is_left_on_the_module(strategy):
    def loss_of(model, tokens):
        return next_token_loss(model, tokens) + sum(block.extra_loss for block in model.blocks)

    model = LanguageModel()
    model.blocks = nn.ModuleList(LeavesALoss() for _ in range(2))
    assert_meets_contract(model, strategy, loss_of)


@dataclasses.dataclass(frozen=True)
class Packet:
    values: dict


class Opaque:
    def __init__(self, logits):
        self.logits = logits


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(30, 22))

    def forward(self, packet):
        return Packet({"rows": [self.table[: packet.values["x"].shape[1]]]})


class OddOutputs(LanguageModel):
    def __init__(self):
        super().__init__()
        self.positions = Positions()

    def forward(self, tokens):
        x = self.embed(tokens)
        rows = self.positions(Packet({"x": x})).values["rows"][0]
        return Opaque(self.head(self.run_blocks(x) * rows))


@pytest.mark.ranks(2)
@every_strategy
def test_outputs_that_alias_a_parameter_or_hide_in_an_object(strategy):
    def loss_of(model, tokens):
        return model(tokens).logits.float().square().sum()

    model = OddOutputs()
    assert_meets_contract(model, strategy, loss_of, units=[model.positions, *model.blocks])


@pytest.mark.ranks(2)
@every_strategy
def test_a_view_output_changed_in_place(strategy):
    model = Variant(output_changed_in_place)
    model.blocks = nn.ModuleList(nn.Linear(22, 22) for _ in range(2))
    assert_meets_contract(model, strategy)


@pytest.mark.ranks(2)
@every_strategy
def test_several_forwards_before_one_backward(strategy):
    def loss_of(model, tokens):
        return next_token_loss(model, tokens) - next_token_loss(model, tokens.flip(1))

    assert_meets_contract(LanguageModel(tied=True), strategy, loss_of)


@pytest.mark.ranks(2)
@every_strategy
def test_forwards_first_then_each_backward_twice(strategy):
    model, batches = wrap(LanguageModel(), strategy), token_batches(2 * ranks())
    losses = [next_token_loss(model, batch) for batch in batches[rank() :: ranks()]]
    for loss in losses * 2:
        loss.backward(retain_graph=True)
    expected = reference.gradients(LanguageModel(), next_token_loss, batches * 2, dtype=torch.bfloat16)
    assert_same_bits(gradients_of(model), expected)


@pytest.mark.ranks(2)
@every_strategy
def test_a_gradient_penalty(strategy):
    def loss_of(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Tanh())
    assert_meets_contract(model, strategy, loss_of, list(torch.randn(4, 2, 5)), None, [model[0], model[2]])


@pytest.mark.ranks(2)
@every_strategy
def test_channels_last_weights_keep_their_layout(strategy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 9, 3), nn.Conv2d(9, 5, 3)).to(memory_format=torch.channels_last)
    images = list(torch.randn(4, 2, 3, 11, 11))
    assert_meets_contract(model, strategy, lambda m, x: m(x).square().sum(), images, None, list(model))


@pytest.mark.ranks(2)
def test_units_with_no_wrapped_root_and_a_list_as_one_unit():
    model = LanguageModel(tied=True)
    expected = reference.gradients(copy.deepcopy(model), next_token_loss, token_batches(), dtype=torch.bfloat16)
    for module in [*model.blocks, [model.embed, model.head]]:
        isoshard.fully_shard(
            module, mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=True
        )
    isoshard.set_gradient_reduce_sum(model)
    assert_same_bits(run_backwards(model), expected)


@pytest.mark.ranks(2)
def test_a_teacher_beside_its_student():
    def loss_of(student, tokens, teacher):
        with torch.inference_mode():
            target = teacher(tokens)
        return (student(tokens) - target.clone()).float().square().sum()

    plain_teacher = LanguageModel(seed=1).bfloat16()
    expected = reference.gradients(
        LanguageModel(), functools.partial(loss_of, teacher=plain_teacher), token_batches(), dtype=torch.bfloat16
    )
    with_teacher = functools.partial(loss_of, teacher=wrap(LanguageModel(seed=1), "zero2"))
    assert_same_bits(run_backwards(wrap(LanguageModel()), with_teacher), expected)


class DoublesInPlace(torch.autograd.Function):
    """Reuses the incoming gradient's memory, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))

    def forward(self, x):
        return (DoublesInPlace.apply(x * self.gain) + self.shift).square()


@pytest.mark.ranks(2, transports=["shm"])
@every_strategy
def test_a_gradient_that_a_later_node_changes_in_place(strategy):
    assert_meets_contract(Shifted(), strategy, lambda m, x: m(x).sum(), list(torch.arange(20.0).view(4, 5)), None)


def compile_blocks(model):
    for block in model.blocks:
        block.compile(fullgraph=True)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
@pytest.mark.slow
def test_compiled_blocks_match_compiled_plain_pytorch_and_compile_once(strategy):
    torch.compiler.reset()
    options = {"dtype": torch.bfloat16, "prepare": compile_blocks}
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches(), wide_lookups=False, **options)
    model = wrap(LanguageModel(), strategy)
    isoshard.set_embedding_accumulation(model, torch.bfloat16)
    compile_blocks(model)
    assert_same_bits(run_backwards(model), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        run_backwards(model)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_whole_model_can_be_compiled():
    torch.compiler.reset()
    model = torch.compile(wrap(LanguageModel(), dtype=None), backend="aot_eager")
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches())
    assert all(relative_error(gradient, expected[name]) < 1e-5 for name, gradient in run_backwards(model).items())
    with torch.compiler.set_stance("fail_on_recompile"):
        run_backwards(model)
