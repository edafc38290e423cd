"""An export has the names, dtypes and values that `save_pretrained` writes, and `compare` opens what it opens."""

import json
import math
import shutil

import fsspec
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import isoshard
from checks import assert_same_bits, whole
from hub_models import OTHER_KINDS, build, publish, with_lora
from isoshard.__main__ import main
from test_export import exported
from test_load_pretrained import on_meta, published

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.devices("cpu")]


def tensors_in(folder):
    return dict(sorted(item for file in folder.glob("*.safetensors") for item in load_file(file).items()))


def assert_same_files(folder, expected):
    ours, theirs = tensors_in(folder), tensors_in(expected)
    assert {name: t.dtype for name, t in ours.items()} == {name: t.dtype for name, t in theirs.items()}
    assert_same_bits(ours, theirs)
    assert len({json.loads((each / "config.json").read_text())["dtype"] for each in (folder, expected)}) == 1


def trained(kind):
    """No tensor has values that 16 bits could hold."""
    model = build(kind)
    for tensor in model.state_dict().values():
        tensor.normal_() if tensor.is_floating_point() else None
    return model


@pytest.mark.parametrize("kind", ["mixtral", "t5", *OTHER_KINDS])
def test_an_export_is_what_save_pretrained_writes_in_any_dtype(tmp_path, kind):
    model = trained(kind)
    model.config.dtype = torch.bfloat16  # As on the hub, whatever the run trains in.
    isoshard.save(tmp_path / "run", model)
    model.save_pretrained(base := tmp_path / "base")
    assert_same_files(exported(tmp_path / "run", tmp_path / "out", "--max-shard-gb=4e-6"), base)
    assert isoshard.compare(tmp_path / "run", tmp_path / "out", exact=True).ok
    for source, dtype in [("run", "bfloat16"), ("run", "float16"), ("base", "float16")]:
        type(model).from_pretrained(base, dtype=getattr(torch, dtype)).save_pretrained(tmp_path / dtype)
        assert_same_files(exported(tmp_path / source, tmp_path / (source + dtype), "--dtype", dtype), tmp_path / dtype)


def test_a_merged_model_and_a_trainers_shards_get_the_hubs_names(tmp_path):
    base = publish(tmp_path / "base", "mixtral")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "checkpoint-1/pytorch_model_fsdp_0", no_dist=True)
    assert_same_files(exported(tmp_path / "checkpoint-1", tmp_path / "out", "--base", base), base)
    assert isoshard.compare(tmp_path / "checkpoint-1", tmp_path / "out", exact=True).ok
    model = with_lora(model, target_modules=["q_proj"], init_lora_weights=False)
    isoshard.save(tmp_path / "run", model)
    model.merge_and_unload().save_pretrained(tmp_path / "expected")
    assert_same_files(exported(tmp_path / "run", tmp_path / "merged", "--merge"), tmp_path / "expected")


def test_an_infinite_option_and_a_module_called_prompt_encoder_are_exported(tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "layers_block_type": ["mlp"]}
    model = transformers.NemotronHForCausalLM(transformers.NemotronHConfig(time_step_limit=(0.0, math.inf), **sizes))
    model.prompt_encoder = torch.nn.ModuleDict({"points": torch.nn.Embedding(2, 2)})  # As in Segment Anything.
    isoshard.save(tmp_path / "run", model)
    model.save_pretrained(tmp_path / "expected")
    assert_same_files(exported(tmp_path / "run", tmp_path / "out"), tmp_path / "expected")


def test_names_follow_the_files_that_training_started_from(tmp_path):
    base = publish(tmp_path / "base", "mixtral", save_original_format=False)
    isoshard.save(tmp_path / "run", model := transformers.AutoModelForCausalLM.from_pretrained(base))
    model.save_pretrained(tmp_path / "expected")
    assert_same_files(exported(tmp_path / "run", tmp_path / "out"), tmp_path / "expected")


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize(
    "kind, dtype, start",
    [("deepseek", torch.bfloat16, "meta"), ("t5", torch.float16, "meta"), ("t5", torch.float16, "cpu")],
)
def test_loading_keeps_in_fp32_what_from_pretrained_keeps_so(tmp_path, kind, dtype, start):
    published(tmp_path, kind)
    model = isoshard.auto_shard((on_meta(build, kind) if start == "meta" else build(kind, seed=1)).to(dtype))
    before = list(model.parameters())
    isoshard.load_pretrained(model, tmp_path)
    expected = type(build(kind)).from_pretrained(tmp_path, dtype=dtype).state_dict()
    assert {tensor.dtype for tensor in expected.values()} == {dtype, torch.float32}
    assert {name: t.dtype for name, t in model.state_dict().items()} == {n: t.dtype for n, t in expected.items()}
    assert_same_bits({name: whole(tensor) for name, tensor in model.state_dict().items()}, expected)
    assert start == "meta" or list(map(id, before)) == list(map(id, model.parameters()))
    tokens = torch.arange(3, 7)[None]
    model(input_ids=tokens, labels=tokens, decoder_input_ids=tokens).loss.backward()
    assert all(p.grad.dtype == p.dtype for p in model.parameters())


@pytest.mark.parametrize("form", ["series", "url", "trainer", "gathered", "adapter"])
def test_compare_opens_what_export_opens(tmp_path, form):
    model, source = build(), tmp_path / "run"
    if form == "series":
        checkpoints = isoshard.Checkpoints(source, signals=())
        for step in (1, 2):
            checkpoints.save(step, build(seed=step), background=False)
    elif form == "url":
        isoshard.save(source := f"memory://{tmp_path.name}", model)
    elif form == "trainer":
        dcp.save({"model": model.state_dict()}, checkpoint_id=source / "pytorch_model_fsdp_0", no_dist=True)
    else:
        base = publish(tmp_path / "base")
        (with_lora(type(model).from_pretrained(base)) if form == "adapter" else model).save_pretrained(source)
        shutil.copy(base / "model.safetensors", source / "ema.safetensors")
    out = exported(source, tmp_path / "out")
    assert main(["compare", str(source), str(out), "--exact"]) == 0
    assert len(isoshard.compare(source, out).parameters) >= len(tensors_in(out))
    fsspec.filesystem("memory").rm(source, recursive=True) if form == "url" else None


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_configuration_that_is_there_stays_and_must_be_the_models(tmp_path, capsys, kind):
    isoshard.save(tmp_path / "run", build())
    build(kind).config.save_pretrained(out := tmp_path / "out")
    before = (out / "config.json").read_bytes()
    assert main(["export", str(tmp_path / "run"), str(out)]) == (0 if kind == "llama" else 2)
    assert (out / "config.json").read_bytes() == before and (out / "model.safetensors").exists() == (kind == "llama")
    assert kind == "llama" or "is not this model's" in capsys.readouterr().err


def test_the_base_of_another_model_is_refused(tmp_path, capsys):
    dcp.save({"model": build().state_dict()}, checkpoint_id=tmp_path / "run", no_dist=True)
    base = publish(tmp_path / "base", "bert")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--base", str(base)]) == 2
    assert "has no tensor of the BertForMaskedLM" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_no_configuration_gets_code_imported(tmp_path, monkeypatch):
    base = publish(tmp_path / "base")
    with_lora(transformers.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "adapter")
    (base / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(base)
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr(transformers, "planted", lambda *_: (tmp_path / "ran").touch(), raising=False)
    changes = {
        tmp_path / "adapter/adapter_config.json": {"megatron_config": {"a": 1}, "megatron_core": "planted"},
        base / "config.json": {
            "architectures": ["planted", "LlamaForCausalLM"],
            "auto_map": {"AutoModel": "planted.Model", "AutoConfig": "planted.Config"},
            "attn_implementation": "someone/kernel",
        },
    }
    for file, change in changes.items():
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    exported(tmp_path / "adapter", tmp_path / "out", "--merge")
    assert main(["plan", str(base)]) == 0 and not (tmp_path / "ran").exists()


def test_a_prompt_that_began_as_text_is_exported_without_its_tokenizer(tmp_path):
    base = publish(tmp_path / "base")
    shutil.copytree(base, tmp_path / "words")
    start = {
        "prompt_tuning_init": "TEXT",
        "prompt_tuning_init_text": "a",
        "tokenizer_name_or_path": f"{tmp_path}/words",
    }
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, **start)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    isoshard.save(tmp_path / "run", model)
    model.save_pretrained(tmp_path / "expected")
    shutil.rmtree(tmp_path / "words")
    assert_same_bits(tensors_in(exported(tmp_path / "run", tmp_path / "out")), tensors_in(tmp_path / "expected"))
    assert json.loads((tmp_path / "out/adapter_config.json").read_text()).items() >= start.items()


def test_a_models_own_code_is_copied_and_not_run(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base := publish(tmp_path / "base"))
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_own.Model"}
    (base / "modeling_own.py").write_text("raise SystemExit")
    isoshard.save(tmp_path / "run", model)
    assert (exported(tmp_path / "run", tmp_path / "out") / "modeling_own.py").read_text() == "raise SystemExit"


def test_an_adapters_name_cannot_lead_out_of_the_export(tmp_path, capsys):
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(publish(tmp_path / "base")))
    model.add_adapter(str(tmp_path / "elsewhere"), model.peft_config["default"])
    isoshard.save(tmp_path / "run", model)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 2
    assert "name is the path" in capsys.readouterr().err and not (tmp_path / "elsewhere").exists()
