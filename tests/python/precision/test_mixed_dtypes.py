"""Any mix of dtypes in one unit, and compute dtypes chosen by name."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, rank, ranks, run_backwards, weights_of, wrap
from hosts import send_through_gloo
from models import LanguageModel, next_token_loss, token_batches

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
FP32 = torch.float32


class EveryDtype(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        values = torch.randn(7, 5)
        trainable = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
        frozen = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool)
        self.trainable = nn.ParameterList(torch.randn(7, 5).to(dtype) for dtype in trainable)
        self.frozen = nn.ParameterList(nn.Parameter((values.abs() * 3).to(dtype), False) for dtype in frozen)
        self.frozen_dtypes = list(frozen)

    def forward(self, seed):
        assert [weight.dtype for weight in self.frozen] == self.frozen_dtypes
        x = torch.randn(7, 5, generator=torch.Generator().manual_seed(seed))
        for weight in [*self.frozen, *self.trainable]:
            x = (x + weight.float()).sin()
        return x


def sum_of(model, seed):
    return model(seed).sum()


@pytest.mark.ranks(2, 3)
@every_strategy
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_every_dtype_shares_a_unit_and_keeps_its_stored_dtype(strategy, dtype):
    model, plain, seeds = wrap(EveryDtype(), strategy, dtype), EveryDtype(), list(range(6))
    assert_same_bits(
        run_backwards(model, sum_of, seeds), reference.gradients(plain, sum_of, seeds, ranks(), dtype=dtype)
    )
    assert [value.dtype for value in model.state_dict().values()] == [p.dtype for p in plain.parameters()]
    for optimizer in (torch.optim.AdamW(model.parameters()), isoshard.AdamW(model.parameters())):
        optimizer.step()
        assert [state["exp_avg"].dtype for state in optimizer.state.values()] == [p.dtype for p in plain.trainable]


@pytest.mark.ranks(3, transports=["c10d"])
def test_a_mixed_unit_takes_one_gather_and_one_exchange():
    send_through_gloo()
    model = wrap(EveryDtype(), "zero2", None)
    sum_of(model, 0).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        sum_of(model, 1).backward()
    calls = [event for event in profile.events() if event.name.startswith("c10d::")]
    control = [512 * ranks()]
    assert len([event for event in calls if event.input_shapes[1] != control]) == 2
    assert (isoshard.stats(model).gathers, isoshard.stats(model).exchanges) == (2, 2)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2)
@every_strategy
def test_fp32_norms_that_plain_pytorch_can_run_keep_its_bits(strategy):
    overrides = {"*norm.*": FP32}
    options = {"dtype": torch.bfloat16, "overrides": overrides}
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches(), **options)
    assert_same_bits(run_backwards(wrap(LanguageModel(), strategy, overrides=overrides)), expected)


class Routed(nn.Module):
    """Written for one dtype. With `casts`, it has the casts that an fp32 router and fp32 norm weights need."""

    def __init__(self, casts):
        super().__init__()
        self.casts = casts
        self.norm = nn.LayerNorm(22)
        self.gain = nn.Parameter(torch.rand(22))
        self.router = nn.Linear(22, 2, bias=False)
        self.experts = nn.ModuleList(nn.Linear(22, 22) for _ in range(2))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        if self.casts:
            taken = tokens if tokens.is_cpu else tokens.float()  # Only the CPU's kernel takes two dtypes.
            normed = F.layer_norm(taken, (22,), self.norm.weight, self.norm.bias.float()).bfloat16() * self.gain
        else:
            normed = self.norm(tokens) * self.gain
        gates = self.router(normed).softmax(-1)
        assert gates.dtype == FP32
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            part = expert(normed.bfloat16() if self.casts else normed) * gates[:, number, None]
            output.index_add_(0, torch.arange(len(tokens)), part.bfloat16() if self.casts else part)
        return x + output.view_as(x)


class RoutedModel(LanguageModel):
    def __init__(self, casts, checkpointed=False):
        super().__init__()
        self.casts, self.checkpointed = casts, checkpointed
        self.blocks = nn.ModuleList(Routed(casts) for _ in range(2))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        logits = self.head(x.float() if self.casts else x)
        assert logits.dtype == FP32
        return logits


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("how", ["full", "replicate", "one unit", "checkpointed", "compiled"])
def test_fp32_norms_routers_and_output_layers_need_no_change_to_the_model(how):
    overrides = {"*norm.weight": FP32, "*gain": None, "*router.*": FP32, "head.weight": FP32}
    options = {"dtype": torch.bfloat16, "overrides": overrides}
    expected = reference.gradients(RoutedModel(casts=True), next_token_loss, token_batches(), **options)
    model = RoutedModel(casts=False, checkpointed=how == "checkpointed")
    units = [] if how in ("one unit", "checkpointed") else None
    wrap(model, "replicate" if how == "replicate" else "full", units=units, overrides=overrides)
    if how == "compiled":
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)
    assert_same_bits(run_backwards(model), expected)


def test_a_pattern_that_matches_nothing_suggests_near_names():
    model = wrap(LanguageModel(), overrides={"*mlp_nrom.weight": FP32})
    with pytest.raises(
        RuntimeError, match=r"'\*mlp_nrom.weight' matches no parameter. The nearest names are 'mlp_norm.weight'"
    ):
        run_backwards(model)


def test_blocks_with_no_root_may_share_a_pattern_that_only_one_matches():
    layers = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3))
    policy = isoshard.MixedPrecisionPolicy(torch.bfloat16, overrides={"bias": None})
    for layer in layers:
        isoshard.fully_shard(layer, mp_policy=policy)
    assert layers(torch.ones(3)).dtype == torch.bfloat16
    assert (layers[1].weight.dtype, layers[1].bias.dtype) == (torch.bfloat16, FP32)


def test_a_stock_policy_is_accepted_with_its_own_override_function():
    if "param_dtype_override_fn" not in {field.name for field in dataclasses.fields(fsdp.MixedPrecisionPolicy)}:
        pytest.skip("this torch has no param_dtype_override_fn")
    layer = nn.Linear(3, 3)
    bias = layer.bias
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=lambda p: FP32 if p is bias else None)
    isoshard.fully_shard(layer, mp_policy=policy)(torch.ones(3))
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.bfloat16, FP32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casting_a_layer_of_a_gathered_unit_reaches_its_shards(dtype):
    model, plain = wrap(LanguageModel(), "zero2"), LanguageModel()
    model(token_batches()[0])
    for each in (model, plain):
        each.head.to(dtype)
    expected = reference.gradients(plain, next_token_loss, token_batches(1), dtype=torch.bfloat16)
    assert_same_bits(run_backwards(model, batches=token_batches(1)), expected)


@pytest.mark.ranks(3)
@every_strategy
@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, isoshard.AdamW])
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(strategy, optimizer_class):
    torch.manual_seed(0)
    model = wrap(nn.Embedding(6, 4), strategy, torch.float16)
    isoshard.set_embedding_accumulation(model, torch.bfloat16)
    optimizer, scaler = optimizer_class(model.parameters()), torch.amp.GradScaler("cpu", init_scale=4)

    def weights_change(size_on_rank_1):
        """Only row 0 gets a gradient, so only its owner finds the overflow in its shard."""
        before = weights_of(model)["weight"]
        optimizer.zero_grad()
        scaler.scale(model(torch.tensor([0])).float().sum() * (size_on_rank_1 if rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        return not torch.equal(weights_of(model)["weight"], before)

    assert not weights_change(1e5) and scaler.get_scale() == 2
    assert weights_change(1) and scaler.get_scale() == 2
