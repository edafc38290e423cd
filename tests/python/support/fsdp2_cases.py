"""Things that FSDP2's users do, each written against a `library` that is stock FSDP2 or isoshard.

A case returns what it saw: tensors, to be compared bit for bit, and other values, to be equal.
"""

import copy
import dataclasses
import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

import isoshard
from checks import device, gradients_of, rank, weights_of, whole
from models import LanguageModel, Layer, next_token_loss, token_batches

CASES = {}
# Stock FSDP2 hangs, raises or is wrong on these, in some release at least, so plain PyTorch decides.
JUDGED_BY_PLAIN = set()


def case(function=None, *, plain=False, **variants):
    """Each keyword lists values of an argument."""
    if function is None:
        return functools.partial(case, plain=plain, **variants)
    for values in itertools.product(*variants.values()):
        name = "-".join([function.__name__, *map(str, values)])
        CASES[name] = functools.partial(function, **dict(zip(variants, values, strict=True)))
        JUDGED_BY_PLAIN.update([name] if plain else [])
    return function


def sharded(library, model=None, units=None, **options):
    model = LanguageModel() if model is None else model
    options.setdefault("mesh", init_device_mesh(device(), (2,)))
    for unit in [*(model.blocks if units is None else units), model]:
        library.fully_shard(unit, **options)
    return model


def batch(step=0):
    return token_batches()[2 * step + rank()]


def features(step=0):
    return torch.randn(3, 22, generator=torch.Generator().manual_seed(2 * step + rank()))


def backward(model, loss_of=next_token_loss, step=0):
    loss_of(model, batch(step)).backward()
    return gradients_of(model)


def train(model, loss_of=next_token_loss, between=lambda step: None):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
    for step in range(3):
        seen.append(backward(model, loss_of, step))
        optimizer.step()
        between(step)
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return seen, weights_of(model)


def kinds(module):
    return {name: (type(p).__name__, p.shape, p.dtype) for name, p in module.named_parameters()}


def shards(model):
    return {name: (p.placements, p.to_local().detach()) for name, p in model.named_parameters()}


@case(value=[True, False, None])
def reshard_after_forward(library, value):
    model = sharded(library, reshard_after_forward=value)
    loss = next_token_loss(model, batch())
    after_forward = kinds(model)
    loss.backward()
    return after_forward, kinds(model), shards(model), train(model)


@case
def lists_as_units(library):
    model = LanguageModel(layers=4)
    return train(sharded(library, model, [list(model.blocks[:2]), list(model.blocks[2:])]))


@case(order=[1, -1])
def a_tied_list_whose_members_run_far_apart(library, order):
    model = LanguageModel(tied=True)
    return train(sharded(library, model, [*model.blocks, [model.embed, model.head][::order]]))


@case
def shard_placement(library):
    model = sharded(library, shard_placement_fn=lambda p: Shard(1) if p.ndim == 2 and p.shape[1] == 22 else None)
    return shards(model), train(model)


@case
def ignored_parameters(library):
    model = LanguageModel()
    sharded(library, model, ignored_params={model.head.weight, model.blocks[1].up.bias})
    return kinds(model), backward(model)


@case
def cpu_offload(library):
    return train(sharded(library, offload_policy=library.CPUOffloadPolicy(pin_memory=False)))


@dataclasses.dataclass
class Bundle:
    x: torch.Tensor
    index: torch.Tensor


class Bundled(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(22, 6)
        self.register_buffer("shift", torch.ones(6))

    def forward(self, bundle, *, extra):
        self.dtypes = bundle.x.dtype, bundle.index.dtype, extra["y"].dtype, self.shift.dtype
        y = self.linear(bundle.x.to(self.linear.weight.dtype))
        return {"first": Bundle(y * 2, bundle.index), "rest": [y.sin(), None]}


@case(cast=[True, False])
def casts_of_inputs_and_outputs(library, cast):
    policy = library.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float64, cast)
    model = sharded(library, Bundled(), [], mp_policy=policy)
    output = model(Bundle(features(), torch.arange(3)), extra={"y": features()})
    (output["first"].x.sum() + output["rest"][0].sum()).backward()
    return model.dtypes, output["first"].x.detach(), output["first"].index, gradients_of(model)


@case
def model_output(library):
    from transformers.modeling_outputs import BaseModelOutput

    class Wrapped(Layer):
        def forward(self, x):
            y = super().forward(x.last_hidden_state)
            return BaseModelOutput(last_hidden_state=y, hidden_states=(y.cos(),))

    torch.manual_seed(0)
    model = nn.Sequential(Wrapped(), Wrapped())
    sharded(library, model, list(model))(BaseModelOutput(features())).hidden_states[0].sum().backward()
    return gradients_of(model)


@case(async_op=[False, True])
def unshard_and_reshard(library, async_op):
    model = sharded(library)
    backward(model)
    handle = model.blocks[1].unshard(async_op=async_op)
    assert handle is None or handle.wait() is None
    gathered = kinds(model), model.blocks[1].up.weight.detach().clone()
    model.blocks[1].reshard()
    return gathered, kinds(model), train(model)


@case
def explicit_prefetch(library):
    model = sharded(library, LanguageModel(layers=4))
    blocks = list(model.blocks)
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 3])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][:2])
    return train(model)


@case(reshard=[True, False])
def accumulation_without_synchronisation(library, reshard):
    model = sharded(library)
    for step in range(3):
        model.set_requires_gradient_sync(step == 2)
        model.set_is_last_backward(step == 2)
        model.set_reshard_after_backward(reshard or step == 2)
        next_token_loss(model, batch(step)).backward()
    return gradients_of(model)


@case
def manual_finalization(library):
    if library.FSDPModule is not isoshard.FSDPModule and not hasattr(library.FSDPModule, "finalize_backward"):
        return accumulation_without_synchronisation(library, reshard=True)  # Older FSDP2's way to the same sum.
    model = sharded(library)
    model.set_manual_backward_finalization(True)
    model.set_requires_gradient_sync(False)
    for step in range(3):
        next_token_loss(model, batch(step)).backward()
    model.set_requires_gradient_sync(True)
    model.finalize_backward(async_op=True).wait()
    return gradients_of(model)


@case
def other_setters(library):
    model = LanguageModel()
    sharded(library, model, [model.embed, *model.blocks])
    model.embed.set_unshard_in_backward(False)
    model.blocks[0].set_reshard_after_forward(False)
    model.blocks[1].set_gradient_divide_factor(4)
    model.blocks[1].set_force_sum_reduction_for_comms(True)
    library.share_comm_ctx([model])
    return train(model)


@case
def another_forward_method(library):
    class Scoring(LanguageModel):
        def score(self, tokens):
            return self.head(self.run_blocks(self.embed(tokens))).square().sum()

    library.register_fsdp_forward_method(model := sharded(library, Scoring()), "score")
    return train(model, lambda model, tokens: model.score(tokens))


@case(how=["initialise", "copy", "assign", "assign in pieces"])
def built_on_the_meta_device(library, how):
    state = sharded(library).state_dict()
    with torch.device("meta"):
        model = LanguageModel()
    sharded(library, model)
    if not how.startswith("assign"):
        model.to_empty(device=device())
    if how == "initialise":
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(state[name])
    elif how == "assign in pieces":
        for name, value in state.items():
            model.load_state_dict({name: value}, strict=False, assign=True)
    else:
        model.load_state_dict(state, assign=how == "assign")
    return train(model)


@case
def state_dict_shares_storage_and_reshards(library):
    model = sharded(library, reshard_after_forward=False)
    with torch.no_grad():
        model(batch())
    state = model.state_dict()
    for value in state.values():
        value.mul_(0.5)
    return {name: type(value) for name, value in state.items()}, train(model)


@case(full=[False, True])
def stock_state_dict_helpers_and_checkpoints(library, full):
    def start():
        model = sharded(library)
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = start()
    backward(model)
    optimizer.step()
    options = dcp_state.StateDictOptions(full_state_dict=full)
    saved = dict(zip("mo", dcp_state.get_state_dict(model, optimizer, options=options), strict=True))
    model, optimizer = start()
    if not full:
        folder = library.folder / library.name
        dcp.save(saved, checkpoint_id=folder)
        saved = dict(zip("mo", dcp_state.get_state_dict(model, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=folder)
    dcp_state.set_state_dict(
        model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"], options=options
    )
    backward(model, step=1)
    optimizer.step()
    return weights_of(model)


@case(reentrant=[True, False], place=["inside", "outside", "wrapper"])
def activation_checkpointing(library, reentrant, place):
    model = LanguageModel()
    for index, block in enumerate(model.blocks):
        if place == "inside":
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=reentrant)
        elif place == "wrapper":
            kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
            model.blocks[index] = checkpoint_wrapper(block, kind)
    if place == "outside":
        run = functools.partial(checkpoint, use_reentrant=reentrant)
        model.run_blocks = lambda x: functools.reduce(lambda x, block: run(block, x), model.blocks, x)
    return train(sharded(library, model))


@case(whole_model=[False, True], plain=True)
def compiled(library, whole_model):
    torch.compiler.reset()
    model = LanguageModel(layers=2)
    for block in [] if whole_model else model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    sharded(library, model)
    runner = torch.compile(model, backend="aot_eager") if whole_model else model
    backward(runner)
    model.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):
        return backward(runner, step=1)


@case(plain=True)
def a_module_called_twice(library):
    model = LanguageModel()
    model.run_blocks = lambda x: model.blocks[0](model.blocks[1](model.blocks[2](model.blocks[0](x))))
    return backward(sharded(library, model))


@case(plain=True)
def several_forwards_before_one_backward(library):
    return backward(sharded(library), lambda model, tokens: next_token_loss(model, tokens) + model(tokens).sum())


@case
def retain_graph(library):
    model = sharded(library)
    loss = next_token_loss(model, batch())
    loss.backward(retain_graph=True)
    loss.backward()
    return gradients_of(model)


@case(plain=True)
def outputs_changed_in_place(library):
    model = LanguageModel()
    model.run_blocks = lambda x: functools.reduce(lambda x, block: block(x).mul_(0.5), model.blocks, x)
    return backward(sharded(library, model), lambda model, tokens: model(tokens).add_(1).square().sum())


@case
def no_input_needs_a_gradient(library):
    model = LanguageModel()
    model.embed.requires_grad_(False)
    return train(sharded(library, model))


@case(plain=True)
def parameters_unused_on_some_ranks(library):
    model = LanguageModel()
    if rank() == 1:
        model.blocks[1].forward = lambda x: model.blocks[1].attention_norm(x)
    return backward(sharded(library, model))


@case(mode=["no_grad", "inference_mode"], plain=True)
def evaluation_between_steps(library, mode):
    model = sharded(library)
    with getattr(torch, mode)():
        before = model(batch(3))
    return before.clone(), backward(model)


@case
def a_teacher_and_a_moving_average(library):
    model, teacher = sharded(library), sharded(library, LanguageModel(seed=1), reshard_after_forward=True)

    def distil(model, tokens):
        with torch.no_grad():
            target = teacher(tokens)
        return (model(tokens) - target).square().sum()

    @torch.no_grad()
    def average(step):
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.5)

    return train(model, distil, average)


@case(phase=["forward", "backward"], plain=True)
def an_exception_on_every_rank(library, phase):
    def fail(*_):
        raise KeyError("planted")

    def hook(module, inputs, output):
        output.register_hook(fail) if phase == "backward" else fail()

    model = sharded(library)
    with model.blocks[1].up.register_forward_hook(hook), pytest.raises(KeyError, match="planted"):
        backward(model)
    model.zero_grad()
    return backward(model, step=1)


@case
def an_optimizer_inside_gradient_hooks(library):
    model, calls = sharded(library), []

    def step(parameter):
        calls.append(parameter)
        torch.optim.SGD([parameter], 0.01).step()
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for number in range(2):
        next_token_loss(model, batch(number)).backward()
    return len(calls), weights_of(model)


@case
def a_child_runs_alone(library):
    model = sharded(library)
    backward(model)
    model.blocks[1](features()).sum().backward()
    return gradients_of(model)


@case
def no_wrapped_root_and_a_unit_without_parameters(library):
    torch.manual_seed(0)
    model = nn.Sequential(Layer(), nn.Tanh(), Layer())
    for module in model:
        library.fully_shard(module, mesh=init_device_mesh(device(), (2,)))
    model(features()).sum().backward()
    return gradients_of(model)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Layer(), Layer(), Layer()])

    def forward(self, x):
        x = self.blocks[0](x)
        return self.blocks[1](x), self.blocks[2](x)


@case(plain=True)
def an_output_that_takes_no_part_in_the_loss(library):
    model, seen = sharded(library, TwoHeads()), []
    for used in ([0], [1], [0, 1], [0]):
        outputs = model(features())
        sum(outputs[index].sum() for index in used).backward()
        seen.append(gradients_of(model))
        model.zero_grad()
    return seen


@case(first=[True, False], plain=True)
def one_unit_with_and_without_gradients(library, first):
    def run_blocks(x):
        for needs_gradient in (first, not first):
            with torch.set_grad_enabled(needs_gradient):
                y = model.blocks[0](x)
            x = x + y
        return model.blocks[1](x)

    model = LanguageModel(layers=2)
    model.run_blocks = run_blocks
    return backward(sharded(library, model))


@case
def frozen_units_release_their_copy_during_backward(library):
    def look(module, inputs, output):
        output.register_hook(lambda _: seen.append(isinstance(model.blocks[2].up.weight, DTensor)))

    model, seen = LanguageModel(), []
    model.blocks[1:].requires_grad_(False)
    model.blocks[0].query.register_forward_hook(look)
    return backward(sharded(library, model)), seen


@case(norm=[1, 2, 3, math.inf])
def stock_clipping(library, norm):
    model = sharded(library)
    backward(model)
    return whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm)), gradients_of(model)


@case
def a_chunked_loss_with_synchronisation_off_for_the_output_layer(library):
    model = LanguageModel()
    model.forward = lambda tokens: model.run_blocks(model.embed(tokens))
    sharded(library, model, [*model.blocks, model.head])
    hidden = model(batch())
    chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(3, dim=1)]
    for index, chunk in enumerate(chunks):
        model.head.set_requires_gradient_sync(index == 2)
        model.head(chunk).square().sum().backward()
    hidden.backward(torch.cat([chunk.grad for chunk in chunks], dim=1))
    return gradients_of(model)


@case
def the_wrapped_class_and_what_is_refused(library):
    model = sharded(library)
    mesh = init_device_mesh(device(), (2,))
    for module in (model, nn.ModuleList([Layer()]), nn.ModuleDict({"a": Layer()})):
        with pytest.raises((AssertionError, ValueError)):
            library.fully_shard(module, mesh=mesh)
    with pytest.raises((AssertionError, TypeError)):
        copy.deepcopy(model)
    assert isinstance(model, LanguageModel) and isinstance(model, dist.fsdp.FSDPModule)
    return type(model).__name__.removeprefix("FSDP")
