"""The examples, run as their docs say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import corpus
from scripts import output_of

EXAMPLES = Path(corpus.__file__).parent


def test_the_demo_learns_loses_a_host_and_ends_with_one_hash(tmp_path):
    demo = subprocess.check_output([sys.executable, "-m", "isoshard", "demo", "--steps=10"], cwd=tmp_path, text=True)
    first, *_, last = map(float, re.findall(r"loss (\S+),", demo))
    assert last < first - 1 and "identical, bit for bit" in demo and not list(tmp_path.iterdir())
    assert re.search(r"ranks: 2\n(.*\n)*isoshard: recovered at step [1-6] on 1 rank, from a snapshot", demo)
    undisturbed, disturbed = re.findall(r"Weights: (\w+)", demo)
    assert undisturbed == disturbed


@pytest.mark.slow
def test_a_run_without_the_switch_that_resumes_on_three_ranks_ends_with_one_ranks_hash(tmp_path):
    whole = output_of(EXAMPLES / "train.py", "--steps=10")
    options = ["--steps=10", f"--checkpoint={tmp_path}"]
    output_of(EXAMPLES / "train.py", *options, "--stop-after=5")
    resumed = output_of(EXAMPLES / "train.py", *options, "--resume", ranks=3)
    assert re.findall(r"Weights: (\w+)", resumed) == re.findall(r"Weights: (\w+)", whole) != []


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("nai\u0308ve\ntext\n\nmore", encoding, newline=newline)
    assert corpus.passages(corpus.read_text(tmp_path / "text"), 99) == ["naïve text\n".encode(), b"more\n"]


@pytest.mark.parametrize("content, cause", [(b"", "no text"), (b"caf\xe9", "byte 3"), (b"a\0b\0", "zero bytes")])
def test_text_that_cannot_be_used_is_refused(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        corpus.read_text(tmp_path / "text")


def test_the_mixture_of_experts_learns_with_idle_experts():
    output = output_of(EXAMPLES / "train_moe.py", "--steps=21", ranks=3)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 1
    assert int(re.search(r"no token in a micro-batch (\d+) times", output)[1]) > 0


def test_the_embedding_mismatch_shows_and_is_cured():
    output = output_of(EXAMPLES / "embedding_mismatch.py", "--modes", "eager", ranks=2)
    times_ddp = {name: float(ratio) for name, ratio in re.findall(r"^(.+?) +\S+e-\d+ +([\d.]+) ", output, re.MULTILINE)}
    assert times_ddp["stock FSDP2, bf16"] > 5 and times_ddp["stock DDP, accumulating in bf16"] > 5
    assert times_ddp["stock FSDP2, accumulating in fp32"] < 2


class Int8Linear(nn.Module):
    """GPT-2's `Conv1D`, with a frozen int8 weight and a scale for each output."""

    def __init__(self, layer):
        super().__init__()
        scale = layer.weight.abs().amax(0) / 127
        self.codes = nn.Parameter((layer.weight / scale).round().clamp(-127, 127).to(torch.int8), requires_grad=False)
        self.scale, self.bias = nn.Parameter(scale, requires_grad=False), layer.bias

    def forward(self, x):
        return x @ (self.codes * self.scale) + self.bias


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("base_dtype", [torch.bfloat16, torch.int8])
def test_lora_learns_and_its_adapter_loads_in_stock_peft(tmp_path, base_dtype):
    import peft
    import transformers

    import finetune_lora as example

    def build_base():
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2, initializer_range=0.1)
        return transformers.GPT2LMHeadModel(config).bfloat16()

    def quantized(model):
        for block in model.get_base_model().transformer.h if base_dtype == torch.int8 else ():
            attention, mlp = block.attn.c_attn, block.mlp
            attention.base_layer, mlp.c_fc = Int8Linear(attention.base_layer), Int8Linear(mlp.c_fc)
        return model

    samples = torch.tensor(list(corpus.read_text(None).encode()[:6600])).view(-1, 33)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    model = quantized(example.add_adapters(build_base()))
    example.shard(model, mesh)
    block = model.get_base_model().transformer.h[0]
    assert {p.dtype for p in block.parameters() if p.requires_grad} == {torch.float32, torch.bfloat16}
    assert base_dtype in {p.dtype for p in block.parameters() if not p.requires_grad}

    before = example.evaluate(model, samples[:8])
    example.train(model, samples[8:], 30, mesh)
    after = example.evaluate(model, samples[:8])
    assert after < before - 0.1
    example.save_adapter(model, tmp_path)
    torch.distributed.barrier()
    assert example.evaluate(quantized(peft.PeftModel.from_pretrained(build_base(), tmp_path)), samples[:8]) == after
