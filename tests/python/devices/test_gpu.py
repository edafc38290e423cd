"""The contract on accelerators, with the kernels that only a real GPU has. `make gpu-trial` runs these."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import reference
import simulator
from checks import STRATEGIES, assert_meets_contract, assert_same_bits, device, ranks, run_backwards, wrap
from decoder import Decoder
from isoshard._tools.cli.doctor import examine
from models import LanguageModel, next_token_loss, token_batches

pytestmark = pytest.mark.devices("cuda")

# Attention's backward splits a sequence this long among blocks, so the order of their sum can show.
LONG = 2048


def meet_the_contract(strategy):
    assert_meets_contract(LanguageModel(tied=True), strategy, batches=token_batches(2 * ranks()))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_contract_holds_on_every_gpu_at_once(cluster, strategy):
    cluster.run(meet_the_contract, max(2, torch.cuda.device_count()), strategy=strategy)


@pytest.mark.devices(simulator.DEVICE, "cuda")
@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_contract_holds_on_long_sequences(strategy):
    length, width = (LONG, 256) if device() == "cuda" else (16, 16)
    torch.manual_seed(0)
    model = Decoder(width, layers=2, context=length)
    assert_meets_contract(model, strategy, batches=token_batches(2 * ranks(), length=length))


@pytest.mark.ranks(2)
def test_compiled_flex_attention_gives_plain_pytorchs_bits():
    mask = create_block_mask(lambda _b, _h, query, key: query >= key, None, None, LONG, LONG, device=device())

    def build():
        torch.manual_seed(0)
        return Decoder(width=64, layers=2, context=LONG, attention=lambda *qkv: flex_attention(*qkv, block_mask=mask))

    def compile_blocks(model):
        for block in model.blocks:
            block.compile(fullgraph=True)
        return model

    batches = token_batches(2 * ranks(), length=LONG)
    expected = reference.gradients(build(), next_token_loss, batches, dtype=torch.bfloat16, prepare=compile_blocks)
    assert_same_bits(run_backwards(wrap(compile_blocks(build())), batches=batches), expected)


@pytest.mark.devices(simulator.DEVICE, "cuda")
@pytest.mark.ranks(2)
def test_a_sum_is_right_in_bf16_whatever_premulsum_gives():
    """The probe is `isoshard doctor`'s. A back end that gets it wrong must be reported with the fix."""
    checks = {check.name: check for check in examine(None)[0]}
    print(probe := checks["PreMulSum in bf16"], flush=True)
    assert probe.status != "wrong" or "set_gradient_reduce_sum" in probe.detail
    assert checks["SUM in bf16"].status == checks["isoshard over c10d in bf16"].status == "ok"
    meet_the_contract("full")
