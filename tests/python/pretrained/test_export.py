"""`isoshard export` writes what `transformers` loads."""

import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import hub_models
import isoshard
from checks import assert_same_bits, wrap
from isoshard.__main__ import main
from places import DATA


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


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin", "model.fp16.safetensors"]
)
def test_a_folder_with_weights_in_another_format_is_refused(checkpoint, tmp_path, capsys, name):
    (tmp_path / name).touch()
    assert main(["export", checkpoint, str(tmp_path)]) == 2
    assert f"{name} already exists" in capsys.readouterr().err and os.listdir(tmp_path) == [name]


def test_a_folder_that_is_no_checkpoint_is_bad_input(tmp_path, capsys):
    assert main(["export", str(tmp_path), str(tmp_path / "out"), "--json"]) == 2
    assert "there is no checkpoint" in json.loads(capsys.readouterr().out)["error"]
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_of_format_version_2_still_names_its_model(tmp_path):
    assert main(["export", str(DATA / "checkpoint-v2"), str(tmp_path)]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


def exported(checkpoint, folder, *options):
    assert main(["export", str(checkpoint), str(folder), *map(str, options)]) == 0
    return folder


@pytest.mark.parametrize("kind", hub_models.KINDS)
def test_the_latest_step_comes_out_with_tied_weights_once_and_all_that_goes_with_them(tmp_path, kind):
    model = isoshard.auto_shard(hub_models.build(kind, seed=1))
    checkpoints = isoshard.Checkpoints(tmp_path / "run", signals=())
    checkpoints.save(1, model)
    isoshard.load_pretrained(model, base := hub_models.publish(tmp_path / "base", kind))
    checkpoints.save(2, model, background=False)
    out, expected = exported(tmp_path / "run", tmp_path / "out"), hub_models.build(kind)
    loaded, report = type(expected).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert_same_bits(loaded.state_dict(), expected.state_dict())
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert sorted(os.listdir(out)) == sorted(os.listdir(base))
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert kind == "bert" or loaded.generation_config.repetition_penalty == 1.25


def test_weights_that_are_no_longer_tied_stay_apart(tmp_path):
    model = hub_models.build()
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    isoshard.save(tmp_path / "run", model)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(exported(tmp_path / "run", tmp_path / "out"))
    assert_same_bits(loaded.state_dict(), model.state_dict())


ADAPTERS = {
    "plain": {},
    "copies and biases": {"modules_to_save": ["lm_head"], "bias": "all", "use_rslora": True},
    "one tied table": {"target_modules": ["embed_tokens", "q_proj"]},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "unfrozen": {},
    "resized": {},
    "ia3": {},
}


def finetuned(base, variant):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(1)
    model.resize_token_embeddings(64, mean_resizing=False) if variant == "resized" else None
    is_lora = variant != "ia3"
    model = (
        hub_models.with_lora(model, **ADAPTERS[variant]) if is_lora else peft.get_peft_model(model, peft.IA3Config())
    )
    model.get_base_model().model.norm.requires_grad_(variant == "unfrozen")
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10 * parameter.requires_grad
    return model


def save_finetuned(folder, variant):
    isoshard.save(folder / "run", isoshard.auto_shard(finetuned(folder / "base", variant)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", ADAPTERS)
def test_an_adapter_loads_in_peft_and_a_merged_model_in_transformers(cluster, tmp_path, variant):
    base = hub_models.publish(tmp_path / "base")
    cluster.run(save_finetuned, 2, folder=tmp_path, variant=variant)
    expected = hub_models.logits_of(finetuned(base, variant))
    adapter, model = exported(tmp_path / "run", tmp_path / "adapter"), hub_models.build()
    model.resize_token_embeddings(64) if variant == "resized" else None
    assert torch.equal(hub_models.logits_of(peft.PeftModel.from_pretrained(model, adapter)), expected)
    assert peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path == str(base)
    assert (adapter / "tokenizer.json").exists() and not (adapter / "config.json").exists()

    merged = transformers.AutoModelForCausalLM.from_pretrained(exported(tmp_path / "run", tmp_path / "out", "--merge"))
    torch.testing.assert_close(hub_models.logits_of(merged), expected)
    again = exported(adapter, tmp_path / "again", "--merge") if variant in ("plain", "unfrozen") else tmp_path / "out"
    assert_same_bits(load_file(again / "model.safetensors"), load_file(tmp_path / "out/model.safetensors"))
    if variant != "one tied table":  # There PEFT's own merge changes the head too.
        assert_same_bits(merged.state_dict(), finetuned(base, variant).merge_and_unload().state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_trainers_folder_takes_what_it_lacks_from_the_base(tmp_path, capsys, has_adapter):
    """As Accelerate lays it out. test_unchanged_scripts.py has a real one."""
    base, folder = hub_models.publish(tmp_path / "base"), tmp_path / "checkpoint-3"
    model = finetuned(base, "copies and biases") if has_adapter else hub_models.build(seed=1)
    state = peft.get_peft_model_state_dict(model) if has_adapter else model.state_dict()
    dcp.save({"model": state}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    for source, cause in [(tmp_path, "such as checkpoint-3"), (folder, "adapter")]:
        assert main(["export", str(source), str(tmp_path / "out"), "--merge"]) == 2 and cause in capsys.readouterr().err
    if has_adapter:
        model.peft_config["default"].save_pretrained(folder)
        loaded = peft.PeftModel.from_pretrained(hub_models.build(), exported(folder, tmp_path / "adapter"))
        assert torch.equal(hub_models.logits_of(loaded), hub_models.logits_of(model))
    out = exported(folder, tmp_path / "out", *["--merge"] if has_adapter else ["--base", base])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same_bits(loaded.state_dict(), (model.merge_and_unload() if has_adapter else model).state_dict())
    assert sorted(os.listdir(out)) == sorted(os.listdir(base))
    assert ("lm_head.weight" in load_file(out / "model.safetensors")) == has_adapter
