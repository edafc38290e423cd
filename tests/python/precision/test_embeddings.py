"""Lookup tables sum their gradients in fp32, or in bf16 on request, in our units and in stock models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
from checks import (
    STRATEGIES,
    assert_meets_contract,
    assert_same_bits,
    device,
    ranks,
    relative_error,
    run_backwards,
    wrap,
)
from models import VOCABULARY, LanguageModel, next_token_loss, token_batches

BF16 = torch.bfloat16
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).mul_(4.7)


class Functional(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, width))

    def forward(self, tokens):
        return F.embedding(tokens, self.table)


class UsedThrice(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * super().forward(tokens.flip(1)) + super().forward(tokens // 2)


TABLES = {
    "scaled": Scaled,
    "functional": Functional,
    "used thrice": UsedThrice,
    "padding_idx": lambda *shape: nn.Embedding(*shape, padding_idx=0),
    "scale_grad_by_freq": lambda *shape: nn.Embedding(*shape, scale_grad_by_freq=True),
}


@pytest.mark.ranks(3, transports=["shm"])
@every_strategy
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_every_kind_of_table_sums_in_fp32_when_tied_too(strategy, table, dtype):
    model = LanguageModel(layers=1)
    model.embed = TABLES[table](VOCABULARY, 22)
    model.head.weight = next(model.embed.parameters())
    assert_meets_contract(model, strategy, dtype=dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_table_under_a_checkpoint_sums_in_fp32(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 2)

        def forward(self, scale):
            return checkpoint(lambda s: self.table(torch.zeros(1001, dtype=int)) * s, scale, use_reentrant=reentrant)

    model = wrap(Model())
    model(torch.ones((), requires_grad=True)).sum().backward()
    assert model.table.weight.grad.to_local()[0, 0] == 1001


@pytest.mark.ranks(2, transports=["shm"])
@every_strategy
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_embedding_bags_sum_in_fp32_and_keep_their_forward(strategy, mode):
    torch.manual_seed(0)
    bag = nn.EmbeddingBag(VOCABULARY, 5, mode="sum" if mode == "weighted" else mode)
    narrow, wide = copy.deepcopy(bag).bfloat16(), copy.deepcopy(bag).bfloat16().float()
    batches, upstream = token_batches(2, rows=300), torch.randn(300, 5).bfloat16()

    def bags(module, tokens, dtype=BF16):
        return module(tokens, per_sample_weights=(tokens % 3 + 1).to(dtype) if mode == "weighted" else None)

    def loss_of(module, tokens):
        output = bags(module, tokens)
        assert_same_bits({"output": output}, {"output": bags(narrow, tokens)})
        return (output * upstream).sum()

    expected = reference.gradients(wide, lambda m, tokens: (bags(m, tokens, torch.float32) * upstream).sum(), batches)
    assert_same_bits(run_backwards(wrap(bag, strategy), loss_of, batches), expected)


def test_the_table_is_gathered_in_its_compute_dtype():
    table = wrap(nn.Embedding(64, 32), "zero2")
    assert table(torch.tensor([1])).dtype == table.weight.dtype == BF16
    assert isoshard.stats(table).gathered_bytes == 64 * 32 * 2


def test_a_hook_on_a_replicated_table_and_autograd_grad_see_the_lookups():
    model, plain = wrap(LanguageModel(tied=True), "replicate", None), LanguageModel(tied=True)
    slopes = [torch.autograd.grad(next_token_loss(m, token_batches()[0]), m.embed.weight)[0] for m in (model, plain)]
    assert torch.equal(*slopes)
    model.embed.weight.register_hook(torch.zeros_like)
    assert not run_backwards(model)["embed.weight"].any()


def stock_fsdp2(model):
    for module in [*getattr(model, "blocks", []), model]:
        fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(BF16, torch.float32))
    return model


@pytest.mark.ranks(2)
@every_strategy
@pytest.mark.parametrize("tied", [False, True])
def test_with_bf16_accumulation_every_gradient_is_stock_fsdp2s(strategy, tied):
    model = wrap(LanguageModel(tied=tied), strategy, mean=True, reduce_dtype=torch.float32)
    isoshard.set_embedding_accumulation(model, BF16)
    ours, stock = run_backwards(model), run_backwards(stock_fsdp2(LanguageModel(tied=tied)))
    options = {"ranks": 2, "divisor": 2, "dtype": BF16, "wide_lookups": False}
    assert_same_bits(ours, reference.gradients(LanguageModel(tied=tied), next_token_loss, token_batches(), **options))
    # In recent releases FSDP2 itself leaves plain PyTorch for these: see docs/precision.md.
    unrounded = ("mlp_norm.weight", *["embed.weight"] * tied) if torch.__version__ >= "2.15" else ()
    assert_same_bits(*({name: g[name] for name in g if not name.endswith(unrounded)} for g in (ours, stock)))


def bigram():
    return LanguageModel(layers=0)


def table_gradient(model, autocast=False, compiled=False):
    def loss_of(_, tokens):
        with torch.autocast(device(), BF16, enabled=autocast):
            return next_token_loss(run, tokens)

    torch.compiler.reset()
    run = torch.compile(model) if compiled else model
    return next(iter(run_backwards(model, loss_of, token_batches(ranks(), 32, 128)).values()))


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_table_is_as_accurate_as_under_stock_ddp(compiled):
    exact = reference.gradients(bigram().double(), next_token_loss, token_batches(2, 32, 128), 2, divisor=2)

    def error(model, autocast=False):
        return relative_error(table_gradient(model, autocast, compiled), exact["embed.weight"])

    ddp = error(DistributedDataParallel(bigram()), autocast=True)
    assert error(wrap(bigram(), "full", mean=True)) <= 1.1 * ddp
    assert error(wrap(bigram(), "replicate", mean=True)) <= 1.1 * ddp
    cured = stock_fsdp2(bigram())
    isoshard.set_embedding_accumulation(cured, torch.float32)
    assert error(cured) <= 2 * ddp  # Stock FSDP2 still rounds the finished gradient to bf16.
    assert compiled or device() != "cpu" or error(stock_fsdp2(bigram())) > 10 * ddp


def test_a_compiled_table_is_not_rounded_to_bf16():
    torch.compiler.reset()
    table = wrap(Scaled(3, 2))
    table.compile(fullgraph=True)
    table(torch.zeros(1001, dtype=int)).float().sum().backward()
    gradient = table.weight.grad.to_local()[0, 0]
    assert gradient != gradient.bfloat16() and abs(gradient / 1001 - 4.7) < 2**-6


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("compiled", [False, True])
def test_stock_ddp_can_accumulate_as_fsdp2_does(compiled):
    model, tokens = bigram(), token_batches()[0]
    rows = model.embed(tokens)
    ddp = DistributedDataParallel(model)
    isoshard.set_embedding_accumulation(ddp, BF16)
    assert_same_bits({"rows": model.embed(tokens)}, {"rows": rows})
    assert torch.equal(table_gradient(ddp, True, compiled), table_gradient(stock_fsdp2(bigram()), False, compiled))


def test_a_plain_model_can_still_be_copied_after_the_switch():
    model = bigram().bfloat16()
    isoshard.set_embedding_accumulation(model, torch.float32)
    twin = copy.deepcopy(model)
    twin.embed(torch.zeros(1000, dtype=int)).sum().backward()
    assert twin.embed.weight.grad[0, 0] == 1000 and model.embed.weight.grad is None


def test_bad_switches():
    with pytest.raises(ValueError, match="Use torch.float32 or torch.bfloat16"):
        isoshard.set_embedding_accumulation(bigram(), torch.int8)
    with pytest.raises(ValueError, match="found no nn.Embedding"):
        isoshard.set_embedding_accumulation(nn.Linear(1, 1), BF16)
