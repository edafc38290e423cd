"""Clipping and AdamW agree with torch's to rounding, and give the same bits however shards are cut."""

import copy
import math
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

import isoshard
from checks import assert_same_bits, gradients_of, relative_error, run_backwards, weights_of, wrap
from models import LanguageModel, token_batches


class Assorted(nn.Module):
    """Odd sizes, a scalar, fewer rows than ranks, every dtype, and one that never gets a gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.matrix = nn.Parameter(torch.randn(67, 131))
        self.scalar = nn.Parameter(torch.randn(()))
        self.short = nn.Parameter(torch.randn(1, 9))
        self.image = nn.Parameter(torch.randn(5, 3, 2, 2).to(memory_format=torch.channels_last))
        self.narrow = nn.Parameter(torch.randn(77).bfloat16())
        self.wide = nn.Parameter(torch.randn(53).double())
        self.unused = nn.Parameter(torch.randn(3))


def give_gradients(model, seed, spread=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        scales = torch.randint(-spread, 1, parameter.shape, generator=generator).exp2()
        gradient = (torch.randn(parameter.shape, generator=generator) * scales).to(parameter.dtype)
        if isinstance(parameter, DTensor):
            gradient = distribute_tensor(gradient, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.grad = None if name == "unused" else gradient


def as_lists(tensors):
    return {name: None if tensor is None else tensor.tolist() for name, tensor in tensors.items()}


def clipped(strategy, norm_type, spread):
    model = wrap(Assorted(), strategy)
    give_gradients(model, 0, spread)
    return isoshard.clip_grad_norm_(model.parameters(), 0.3, norm_type).item(), as_lists(gradients_of(model))


def on_every_cut(cluster, function, **options):
    cuts = [(0, "full"), (2, "full"), (3, "full"), (4, "full"), (2, "replicate")]
    results = [r for count, strategy in cuts for r in cluster.run(function, count, strategy=strategy, **options)]
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize("norm_type, spread", [(2, 0), (2, 100), (1, 20), (3, 20), (2.5, 20), (math.inf, 20)])
def test_the_norm_is_exact_and_does_not_depend_on_the_cut(cluster, norm_type, spread):
    norm, gradients = on_every_cut(cluster, clipped, norm_type=norm_type, spread=spread)
    plain = Assorted()
    give_gradients(plain, 0, spread)
    values = [abs(x) for p in plain.parameters() if p.grad is not None for x in p.grad.flatten().tolist()]
    if norm_type == 2:
        assert norm == math.sqrt(sum(Fraction(x) ** 2 for x in values))
    else:
        expected = max(values) if norm_type == math.inf else math.fsum(x**norm_type for x in values) ** (1 / norm_type)
        assert math.isclose(norm, expected, rel_tol=1e-15)
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3, norm_type)
    assert relative_error(torch.tensor(gradients["matrix"]), plain.matrix.grad) < 1e-4


@pytest.mark.ranks(3)
def test_small_and_non_finite_gradients():
    model = wrap(Assorted())
    assert isoshard.clip_grad_norm_(model.parameters(), 1) == 0
    give_gradients(model, 0)
    before = gradients_of(model)
    isoshard.clip_grad_norm_(model.parameters(), 1e9)
    assert_same_bits(gradients_of(model), before)
    for value in (torch.inf, torch.nan):
        model.short.grad.to_local().fill_(value)  # Only rank 0 has any of it.
        for norm_type in (2, math.inf):
            with pytest.raises(RuntimeError, match="non-finite"):
                isoshard.clip_grad_norm_(model.parameters(), 1, norm_type, error_if_nonfinite=True)


@pytest.mark.ranks(2, transports=["shm"])
def test_clipping_and_stepping_reach_the_shards_of_a_unit_that_is_gathered():
    models = [wrap(LanguageModel(), "zero2") for _ in range(2)]
    for model in models:
        run_backwards(model)
    with torch.no_grad():
        models[1](token_batches()[0])
    for model in models:
        isoshard.clip_grad_norm_(model.parameters(), 0.1)
        torch.optim.SGD(model.parameters(), lr=1).step()
        for module in [*model.blocks, model]:
            module.reshard()
    assert_same_bits(*map(weights_of, models))


def make_optimizer(kind, model, **options):
    first, *rest = model.parameters()
    return kind([{"params": [first], "lr": 3e-2, "weight_decay": 0.3}, {"params": rest}], lr=1e-2, **options)


def take_steps(model, optimizer, seeds):
    for seed in seeds:
        give_gradients(model, seed)
        optimizer.step()


def trained(strategy=None, kind=isoshard.AdamW, **options):
    model = wrap(Assorted(), strategy) if strategy else Assorted()
    optimizer = make_optimizer(kind, model, **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)  # It changes the betas too.
    for seed in range(6):
        take_steps(model, optimizer, [seed])
        schedule.step()
    return as_lists(weights_of(model))


def assert_agree_to_rounding(actual, expected):
    for name, parameter in Assorted().named_parameters():
        pair = [torch.as_tensor(weights[name], dtype=torch.float64) for weights in (actual, expected)]
        assert relative_error(*pair) <= 4 * torch.finfo(parameter.dtype).eps, name


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.8, 0.6), "eps": 0.1}])
def test_adamw_agrees_with_torchs_and_does_not_depend_on_the_cut(cluster, options):
    assert_agree_to_rounding(on_every_cut(cluster, trained, **options), trained(kind=torch.optim.AdamW, **options))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("first, second", [(isoshard.AdamW, torch.optim.AdamW), (torch.optim.AdamW, isoshard.AdamW)])
def test_state_dicts_move_between_the_two_adamws(first, second):
    model, plain = wrap(Assorted()), Assorted()
    take_steps(plain, make_optimizer(torch.optim.AdamW, plain), range(6))
    before, after = make_optimizer(first, model), make_optimizer(second, model, betas=(0.1, 0.1))
    take_steps(model, before, range(3))
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    take_steps(model, after, range(3, 6))
    assert_agree_to_rounding(weights_of(model), weights_of(plain))


@pytest.mark.ranks(3, transports=["shm"])
@pytest.mark.parametrize("max_norm", [0.7, 1e9])
def test_clipping_inside_the_step_gives_the_same_bits(max_norm):
    apart, together = wrap(Assorted()), wrap(Assorted())
    optimizers = [make_optimizer(isoshard.AdamW, model) for model in (apart, together)]
    for seed in range(3):
        give_gradients(apart, seed)
        give_gradients(together, seed)
        norm = isoshard.clip_grad_norm_(apart.parameters(), max_norm)
        optimizers[0].step()
        optimizers[1].step(max_norm=max_norm)
        assert optimizers[1].grad_norm == norm
    assert_same_bits(weights_of(together), weights_of(apart))


def test_threads_change_no_bit():
    def norm_and_weights(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        layer = wrap(nn.Linear(701, 703))
        layer(torch.randn(1, 701)).square().sum().backward()
        norm = isoshard.clip_grad_norm_(layer.parameters(), 1)
        isoshard.AdamW(layer.parameters()).step()
        return weights_of(layer) | {"norm": norm}

    threads = torch.get_num_threads()
    try:
        assert_same_bits(norm_and_weights(3), norm_and_weights(1))
    finally:
        torch.set_num_threads(threads)


def test_unsupported_options_are_refused():
    with pytest.raises(NotImplementedError, match="differentiable=True"):
        isoshard.AdamW(Assorted().parameters(), differentiable=True)
    with pytest.raises(RuntimeError, match="norm_type is 0"):
        isoshard.clip_grad_norm_(Assorted().parameters(), 1, 0)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(3, transports=["shm"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_stock_fused_adam_gives_shards_what_it_gives_their_rows(kind, amsgrad):
    model = wrap(LanguageModel(layers=1), dtype=None)
    rows = [parameter.to_local().detach().clone() for parameter in model.parameters()]
    optimizers = [kind(each, 0.1, weight_decay=0.1, amsgrad=amsgrad, fused=True) for each in (model.parameters(), rows)]
    for _ in range(3):
        model.zero_grad()
        run_backwards(model)
        for own, parameter in zip(rows, model.parameters(), strict=True):
            own.grad = parameter.grad.to_local().clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_same_bits(dict(enumerate(p.to_local() for p in model.parameters())), dict(enumerate(rows)))
