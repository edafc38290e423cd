"""What users ask of autograd through a parameter works as in plain PyTorch, though the forward uses a copy of it."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
from checks import (
    STRATEGIES,
    assert_close,
    assert_same_bits,
    device,
    gradients_of,
    rank,
    ranks,
    run_backwards,
    weights_of,
    whole,
    wrap,
)
from models import LanguageModel, Perceptron, feature_batches, next_token_loss, square_loss, token_batches

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
BF16 = torch.bfloat16


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping", "after, on the original"])
def test_a_hook_sees_each_whole_local_gradient_unrounded_until_it_is_removed(strategy, when):
    def clamp(gradient):
        return gradient.clamp(-0.5, 0.5)

    def register():
        owner = model if when == "after wrapping" else originals
        return [owner.get_parameter(name).register_hook(clamp) for name in hooked]

    model, hooked, batches = LanguageModel(), ("embed.weight", "blocks.1.up.weight"), token_batches(4)
    terms = [reference.gradients(model, next_token_loss, [batch], dtype=BF16) for batch in batches]
    expected = {name: sum(clamp(term[name]) for term in terms) for name in hooked}
    originals = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    handles = register() if when == "before wrapping" else []
    wrap(model, strategy).to(torch.float32)
    handles = handles or register()
    actual = run_backwards(model, batches=batches)
    assert_same_bits({name: actual[name] + 0 for name in hooked}, expected)
    for handle in handles:
        handle.remove()
    model.zero_grad()
    assert_same_bits(
        run_backwards(model, batches=batches),
        reference.gradients(LanguageModel(), next_token_loss, batches, dtype=BF16),
    )


@pytest.mark.ranks(2)
@every_strategy
def test_a_backward_reaches_its_inputs_and_no_other_parameter(strategy):
    model, batches = wrap(LanguageModel(), strategy), token_batches(2)
    inputs = {name: p for name, p in model.named_parameters() if name.startswith(("embed", "blocks.1"))}
    next_token_loss(model, batches[rank()]).backward(inputs=list(inputs.values()))
    expected = reference.gradients(LanguageModel(), next_token_loss, batches, dtype=BF16)
    assert_same_bits(gradients_of(model), {name: g if name in inputs else None for name, g in expected.items()})


@pytest.mark.ranks(2)
@every_strategy
def test_autograd_grad_gives_this_ranks_gradient_and_leaves_grad_alone(strategy):
    model, batch = wrap(LanguageModel(), strategy), token_batches(2)[rank()]
    named = dict(model.named_parameters())
    gradients = torch.autograd.grad(next_token_loss(model, batch), list(named.values()))
    expected = reference.gradients(LanguageModel(), next_token_loss, [batch], dtype=BF16)
    assert_same_bits(dict(zip(named, gradients, strict=True)), expected)
    assert all(parameter.grad is None for parameter in named.values())


def penalty_on_gradients(parameters, weight=1):
    penalty = sum((parameter.grad * parameter.grad).sum() for parameter in parameters)
    return weight * (penalty.full_tensor() if hasattr(penalty, "full_tensor") else penalty)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.ranks(2, 3)
@every_strategy
def test_a_penalty_on_grad_trains_after_create_graph(strategy):
    plain, batches = Perceptron().double(), [batch.double() for batch in feature_batches(2 * ranks())]
    model = wrap(copy.deepcopy(plain), strategy, None, mean=True)
    parameters = list(model.parameters())
    for batch in batches:
        (square_loss(plain, batch) / ranks()).backward(create_graph=True)
    for batch in batches[rank() :: ranks()]:
        square_loss(model, batch).backward(create_graph=True)
    # Replicas may each weigh it otherwise. The weights' mean is 1.
    weight = 2 * (rank() + 1) / (ranks() + 1) if strategy == "replicate" else 1
    penalties = penalty_on_gradients(plain.parameters()), penalty_on_gradients(parameters, weight)
    for each, penalty in zip((plain, model), penalties, strict=True):
        each.zero_grad()
        penalty.backward()
    assert_close(gradients_of(model), gradients_of(plain), 1e-12)


def tensor_parallel(model):
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model.blocks[1][0], mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    return {"mesh": mesh["dp"]}


LAYOUTS = {
    "hsdp": lambda model: {"mesh": init_device_mesh(device(), (2, 2))},
    "columns": lambda model: {"shard_placement_fn": lambda parameter: Shard(-1)},
    "offload": lambda model: {"offload_policy": isoshard.CPUOffloadPolicy()},
    "tensor parallel": tensor_parallel,
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.ranks(4, transports=["c10d"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hooks_and_create_graph_work_in_every_layout(layout):
    plain = Perceptron().double()
    plain.gain = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
    plain.register_forward_hook(lambda module, inputs, output: output * module.gain)
    model = copy.deepcopy(plain)
    options = LAYOUTS[layout](model)
    for module in [*model.blocks, model]:
        isoshard.fully_shard(module, **options)
    parameters, shares = list(model.parameters()), 2 if layout == "tensor parallel" else 4
    batches = [batch.double() for batch in feature_batches(shares)]
    for each in (plain, model):
        each.blocks[1][0].weight.register_hook(lambda gradient: 3 * gradient)
    (sum(square_loss(plain, batch) for batch in batches) / shares).backward(create_graph=True)
    square_loss(model, batches[rank() * shares // 4]).backward(create_graph=True)
    assert_close(gradients_of(model), gradients_of(plain), 1e-12)
    if layout == "tensor parallel":  # Torch's own gets second derivatives wrong.
        return
    penalties = [sum(whole(p.grad).square().sum() for p in each) for each in (plain.parameters(), parameters)]
    for each, penalty in zip((plain, model), penalties, strict=True):
        each.zero_grad()
        penalty.backward()
    assert_close(gradients_of(model), gradients_of(plain), 1e-12)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_hook_works_in_compiled_blocks_and_a_compiled_optimizer_steps():
    torch.compiler.reset()
    model, batches = wrap(Perceptron(), dtype=None), feature_batches(4)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    model.blocks[1][0].weight.register_hook(torch.zeros_like)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), weights_of(model)

    @torch.compile(backend="aot_eager")
    def step(batch):
        square_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    model.set_requires_gradient_sync(False)
    square_loss(model, batches[rank()]).backward()
    model.set_requires_gradient_sync(True)
    step(batches[2 + rank()])
    gradients = reference.gradients(Perceptron(), square_loss, batches) | {"blocks.1.0.weight": 0}
    assert_close(weights_of(model), {name: before[name] - gradients[name] for name in before}, 1e-5)


class WideProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient.float().T @ ctx.saved_tensors[0].float()


class WideHead(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(6, 5, bias=False)

    def forward(self, x):
        return WideProduct.apply(x.bfloat16(), self.weight)


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("how", ["by the policy", "before wrapping", "after wrapping", "any dtype", "not at all"])
def test_grad_dtype_is_honoured(strategy, how):
    plain, model, batches = WideHead().bfloat16(), WideHead(), feature_batches(4)
    plain.weight.grad_dtype = BF16 if how == "not at all" else torch.float32
    terms = [torch.autograd.grad(square_loss(plain, batch), plain.weight)[0].float() for batch in batches]
    if how in ("by the policy", "not at all"):
        wrap(model, strategy, grad_dtype=torch.float32 if how == "by the policy" else None)
    elif how == "after wrapping":
        wrap(model, strategy).weight.grad_dtype = torch.float32
        model.bfloat16()
    else:
        model.bfloat16().weight.grad_dtype = None if how == "any dtype" else torch.float32
        wrap(model, strategy)
    assert_same_bits(run_backwards(model, square_loss, batches), {"weight": sum(terms)})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("statistic", ["mean", "var"])
def test_a_penalty_on_a_shard_adds_to_its_gradient(statistic):
    plain, batches = Perceptron(), feature_batches(2)
    model = wrap(copy.deepcopy(plain), dtype=None, mean=True)
    for batch in batches:
        ((square_loss(plain, batch) + getattr(plain.blocks[1][0].weight, statistic)()) / 2).backward()
    loss = square_loss(model, batches[rank()])
    (loss + getattr(model.blocks[1][0].weight, statistic)().full_tensor()).backward()
    assert_close(gradients_of(model), gradients_of(plain), 1e-6)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_penalty_that_is_left_a_dtensor_gets_advice_that_works():
    plain, batches = Perceptron(), feature_batches(2)
    model = wrap(Perceptron(), "zero2", None, units=[], mean=True)

    def penalty(model):
        return sum(parameter.pow(2).sum() for parameter in model.parameters())

    with pytest.raises(RuntimeError, match=r"Call reshard\(\) .* penalty.full_tensor\(\) to the loss. DTensor says"):
        (penalty(model) + square_loss(model, batches[rank()])).backward()
    model.zero_grad()
    loss = square_loss(model, batches[rank()])
    model.reshard()
    (loss + penalty(model).full_tensor()).backward()
    (sum(square_loss(plain, batch) for batch in batches) / 2 + penalty(plain)).backward()
    assert_close(gradients_of(model), gradients_of(plain), 1e-6)


@pytest.mark.ranks(2)
def test_a_penalty_on_a_shard_that_has_a_hook_needs_its_own_backward():
    plain, batches = Perceptron(), feature_batches(2)
    model = wrap(copy.deepcopy(plain), dtype=None)
    weight, plain_weight = model.blocks[1][0].weight, plain.blocks[1][0].weight
    for each in (weight, plain_weight):
        each.register_hook(lambda gradient: gradient * 2)
    with pytest.raises(RuntimeError, match="give the penalty a backward of its own"):
        (square_loss(model, batches[rank()]) + weight.var().full_tensor()).backward()
    model.zero_grad()
    square_loss(model, batches[rank()]).backward()
    weight.var().full_tensor().backward()
    (sum(square_loss(plain, batch) for batch in batches) + plain_weight.var()).backward()
    assert_close(gradients_of(model), gradients_of(plain), 1e-6)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("placement", [Replicate(), Shard(1), Partial(), None], ids=str)
def test_a_grad_that_is_placed_otherwise_is_continued_from(placement):
    model, batches = wrap(Perceptron(), dtype=None), feature_batches(3)
    weight, start = model.blocks[0][0].weight, torch.arange(36.0).view(6, 6) * 3
    if placement is None:
        weight.grad = start
    elif placement.is_partial():
        weight.grad = type(weight).from_local(start / 3, weight.device_mesh, [placement])
    else:
        weight.grad = distribute_tensor(start, weight.device_mesh, [placement])
    terms = [reference.gradients(Perceptron(), square_loss, [batch])["blocks.0.0.weight"] for batch in batches]
    assert torch.equal(run_backwards(model, square_loss, batches)["blocks.0.0.weight"], sum(terms, start))


@pytest.mark.ranks(2)
def test_replicas_whose_grad_differs_average_it_as_ddp_does():
    model, batches = wrap(Perceptron(), "replicate", None, mean=True), feature_batches(4)
    parameters = list(model.parameters())
    for parameter, own in zip(
        parameters, torch.autograd.grad(square_loss(model, batches[rank()]), parameters), strict=True
    ):
        parameter.grad = own
    actual = run_backwards(model, square_loss, batches[2:])
    assert_close(actual, reference.gradients(Perceptron(), square_loss, batches, 2, 2), 1e-6)
    isoshard.set_gradient_reduce_sum(model)
    parameters[0].grad += rank()
    with pytest.raises(RuntimeError, match="already differ between ranks"):
        run_backwards(model, square_loss, batches[2:])


@pytest.mark.ranks(2)
def test_a_gradient_assigned_to_the_gathered_copy_is_exchanged():
    model, batches = wrap(Perceptron(), "zero2", None), feature_batches(2)
    optimizer = torch.optim.SGD(model.parameters())
    model.set_reshard_after_backward(False)
    model.set_requires_gradient_sync(False)
    loss, gathered = square_loss(model, batches[rank()]), list(model.parameters())
    for parameter, gradient in zip(gathered, torch.autograd.grad(loss, gathered), strict=True):
        parameter.grad = gradient
    with pytest.raises(RuntimeError, match="cannot see the gradient of .* finalize_backward"):
        optimizer.step()
    model.set_requires_gradient_sync(True)
    model.finalize_backward()
    assert_same_bits(gradients_of(model), reference.gradients(Perceptron(), square_loss, batches))


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_frozen_pass_between_forward_and_backward_leaves_no_trace(strategy, reentrant):
    def loss_of(model, x):
        policy = model(x.clone().requires_grad_())
        model.requires_grad_(False)
        with torch.no_grad():
            target = model(x + 1)
        model.requires_grad_(True)
        return (policy - target).square().sum()

    def build():
        model = Perceptron()
        model.run = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
        return model

    expected = reference.gradients(build(), loss_of, feature_batches(4))
    assert_same_bits(run_backwards(wrap(build(), strategy, None), loss_of, feature_batches(4)), expected)


def foreach_sgd(parameters):
    return torch.optim.SGD(parameters, foreach=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, foreach_sgd, isoshard.AdamW])
def test_a_step_between_forward_and_backward_is_refused_as_in_plain_pytorch(optimizer):
    model, batch = wrap(Perceptron(), dtype=None), feature_batches(1)[0]
    optimizer = optimizer(model.parameters())
    square_loss(model, batch).backward()
    loss = square_loss(model, batch)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2, transports=["shm"])
def test_a_layer_can_be_frozen_and_cast_while_a_graph_is_alive():
    model = wrap(Perceptron(), dtype=None)
    loss = square_loss(model, feature_batches(1)[0])
    loss.backward()
    model.blocks[0][0].requires_grad_(False).double()
    assert model.blocks[0][0].weight.dtype == torch.float64
