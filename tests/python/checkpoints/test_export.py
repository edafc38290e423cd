"""`isoshard export` writes what `transformers` loads."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import isoshard
from checks import assert_same_bits, wrap
from isoshard.__main__ import main


def build():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=61, n_positions=8, n_embd=12, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def save_sharded(folder):
    model = build()
    isoshard.save(folder, wrap(model, units=model.transformer.h), isoshard.AdamW(model.parameters()), extra=1)


@pytest.fixture(scope="module")
def checkpoint(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    cluster.run(save_sharded, 3, folder=folder)
    return str(folder)


@pytest.mark.parametrize(
    "options, dtype", [([], torch.float32), (["--max-shard-gb=4e-6", "--dtype=bfloat16"], torch.bfloat16)]
)
def test_transformers_loads_the_folder(checkpoint, tmp_path, capsys, options, dtype):
    assert main(["export", checkpoint, str(tmp_path), "--json", *options]) == 0
    assert len(files := json.loads(capsys.readouterr().out)["files"]) > (3 if options else 1)
    assert sorted(map(str, tmp_path.iterdir())) == files
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    assert_same_bits(model.state_dict(), build().to(dtype).state_dict())
    assert model.lm_head.weight is model.transformer.wte.weight


def test_the_installed_command_writes_one_file_and_never_overwrites(checkpoint, tmp_path, capsys):
    file = tmp_path / "weights.safetensors"
    subprocess.run([sys.executable, "-m", "isoshard", "export", checkpoint, file], check=True)
    assert_same_bits(load_file(file), build().state_dict())
    assert main(["export", checkpoint, str(file)]) == 2
    assert "already exists" in capsys.readouterr().err


def test_a_folder_that_is_no_checkpoint_is_bad_input(tmp_path, capsys):
    assert main(["export", str(tmp_path), str(tmp_path / "out"), "--json"]) == 2
    assert "there is no checkpoint" in json.loads(capsys.readouterr().out)["error"]
    assert not (tmp_path / "out").exists()
