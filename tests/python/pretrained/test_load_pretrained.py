"""`load_pretrained` gives a sharded model what `from_pretrained` gives a whole one."""

import json
import re
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import isoshard
from checks import assert_same_bits, rank, ranks, weights_of, whole, wrap
from hub_models import KINDS, TOKENS, build, logits_of, publish, with_lora
from models import Perceptron

pytestmark = pytest.mark.devices("cpu")


def published(folder, kind="llama", **options):
    publish(folder, kind, **options) if rank() == 0 else None
    dist.barrier()
    return folder


def on_meta(make=build, *arguments, **options):
    with torch.device("meta"):
        return make(*arguments, **options)


def all_tensors_of(model):
    return {name: whole(tensor) for name, tensor in [*model.state_dict().items(), *model.named_buffers()]}


@pytest.mark.ranks(3, transports=["shm"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_meta_model_gets_every_weight_and_buffer_from_sharded_files(tmp_path, kind):
    published(tmp_path, kind, max_shard_size="8kB")
    model = isoshard.auto_shard(on_meta(build, kind))
    assert isoshard.load_pretrained(model, tmp_path) == ([], [])
    expected = type(build(kind)).from_pretrained(tmp_path)
    assert_same_bits(all_tensors_of(model), all_tensors_of(expected))
    assert torch.equal(logits_of(model), logits_of(expected))
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    assert kind == "bert" or model.generation_config.repetition_penalty == 1.25


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate", "blocks alone"])
@pytest.mark.parametrize("start", ["meta", "emptied", "used"])
def test_the_model_may_be_in_any_state_and_another_dtype_and_then_trains(tmp_path, strategy, start):
    def make():
        return transformers.AutoModelForCausalLM.from_config(build().config, dtype=torch.bfloat16)

    if (strategy, start) == ("blocks alone", "emptied"):
        pytest.skip("torch's to_empty unties the weights that no unit holds")
    published(tmp_path)
    model = make() if start == "used" else on_meta(make)
    if strategy == "blocks alone":
        for block in model.model.layers:
            isoshard.fully_shard(block)
    else:
        wrap(model, strategy, None, units=model.model.layers, mean=True)
    model.to_empty(device="cpu") if start == "emptied" else logits_of(model) if start == "used" else None
    optimizer = torch.optim.SGD(model.model.layers.parameters(), 1.0) if start != "meta" else None
    isoshard.load_pretrained(model, str(tmp_path))
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_bits(all_tensors_of(model), all_tensors_of(expected))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for each in (model, expected):
        each(input_ids=TOKENS, labels=TOKENS).loss.backward()
    (optimizer or torch.optim.SGD(model.model.layers.parameters(), 1.0)).step()
    torch.optim.SGD(expected.model.layers.parameters(), 1.0).step()
    assert_same_bits(weights_of(model), weights_of(expected))


@pytest.mark.ranks(4, transports=["shm"])
@pytest.mark.parametrize("other", ["replicas", "tensor", "stages"])
def test_any_mesh_gets_its_own_parts(tmp_path, other):
    published(tmp_path)
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner")), on_meta()
    if other == "tensor":
        plan = {"up_proj": ColwiseParallel(), "gate_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(model.model.layers[0].mlp, mesh["inner"], plan)
    if other == "stages":
        delattr(*[(model, "lm_head"), (model.model, "embed_tokens")][mesh["outer"].get_local_rank()])
    isoshard.auto_shard(model, mesh={"replicas": mesh, "tensor": mesh["outer"], "stages": mesh["inner"]}[other])
    assert isoshard.load_pretrained(model, tmp_path) == ([], [])
    loaded, expected = all_tensors_of(model), all_tensors_of(build())
    assert len(expected) - len(loaded) == (other == "stages")
    assert_same_bits(loaded, {name: expected[name] for name in loaded})


def test_a_head_that_was_untied_gets_its_own_values(tmp_path):
    resave(publish(tmp_path), lambda state: {"lm_head.weight": -state[TABLE]})
    model = on_meta()
    model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
    isoshard.load_pretrained(isoshard.auto_shard(model), tmp_path)
    table = build().lm_head.weight
    assert torch.equal(weights_of(model)[TABLE], table) and torch.equal(whole(model.lm_head.weight), -table)


def adapters_after_loading(folder, start, seed):
    model = isoshard.auto_shard(on_meta(lambda: with_lora(build(), modules_to_save=["norm"])))
    model.to_empty(device="cpu") if start == "emptied" else None
    before = torch.get_rng_state()
    assert isoshard.load_pretrained(model, folder, seed=seed) == ([], [])
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(logits_of(model), logits_of(build()))
    assert model.peft_config["default"].base_model_name_or_path == str(folder)
    return [weight.tolist() for name, weight in weights_of(model).items() if "lora_A" in name]


def test_adapters_start_as_peft_would_start_them_and_the_same_on_any_ranks(cluster, tmp_path):
    runs = [(0, "meta", 0), (3, "meta", 0), (2, "emptied", 0), (2, "meta", 1)]
    one, three, emptied, reseeded = (
        cluster.run(adapters_after_loading, count, folder=publish(tmp_path), start=start, seed=seed)[0]
        for count, start, seed in runs
    )
    assert one == three == emptied != reseeded and one[0] != one[1]
    assert all(0 < torch.tensor(matrix).abs().max() <= len(matrix[0]) ** -0.5 for matrix in one)


def test_adapters_that_have_values_keep_them_unless_they_came_from_the_wrong_base(tmp_path):
    model = isoshard.auto_shard(with_lora(build(seed=1), init_lora_weights=False))
    before = {name: weight.clone() for name, weight in weights_of(model).items() if "lora" in name}
    isoshard.load_pretrained(model, publish(tmp_path))
    assert_same_bits({name: weights_of(model)[name] for name in before}, before)
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(RuntimeError, match="from the base's weights"):
            isoshard.load_pretrained(with_lora(build(), **options), tmp_path)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_new_head_is_an_error_unless_allowed_and_then_is_reported(tmp_path):
    published(tmp_path, "bert")
    model = isoshard.auto_shard(on_meta(transformers.BertForTokenClassification, build("bert").config))
    with pytest.raises(RuntimeError, match="lacks 'classifier.weight' and 1 more.*strict=False"):
        isoshard.load_pretrained(model, tmp_path)
    assert model.classifier.weight.is_meta
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        missing, unexpected = isoshard.load_pretrained(model, tmp_path, strict=False)
    assert missing == ["classifier.weight", "classifier.bias"] and "cls.predictions.bias" in unexpected
    assert len(caught) == (0 if rank() else 2)
    assert not whole(model.classifier.bias).any() and 0.005 < whole(model.classifier.weight).std() < 0.04


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize(
    "kind, change, name",
    [
        ("llama", {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight"),
        ("llava", {"multimodal_projector_bias": False}, "multi_modal_projector.linear_1.bias"),
        ("vit", {"qkv_bias": False}, "vit.encoder.layer.0.attention.attention.key.bias"),
    ],
)
def test_a_weight_that_the_models_layers_lack_is_an_error_unless_allowed(tmp_path, kind, change, name):
    published(tmp_path, kind)
    model = isoshard.auto_shard(on_meta(build, kind, **change))
    with pytest.raises(RuntimeError, match=f"has '{name}' and .* which the model lacks.*strict=False"):
        isoshard.load_pretrained(model, tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert name in isoshard.load_pretrained(model, tmp_path, strict=False).unexpected_keys


def test_a_table_may_be_computed_from_another(tmp_path):
    class Rotary(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.angles, self.steps = (nn.Buffer(torch.empty(3), persistent=False) for _ in range(2))

        def reset_parameters(self):
            if hasattr(self, "steps"):
                self.angles.copy_(2 * self.steps.copy_(torch.arange(3)))

    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "model.safetensors")
    isoshard.load_pretrained(model := on_meta(Rotary), tmp_path)
    assert model.angles.tolist() == [0, 2, 4]


def test_layers_that_only_draft_tokens_may_be_left_out(tmp_path):
    model = on_meta(build, "llama", num_hidden_layers=1, num_nextn_predict_layers=1)
    with pytest.warns(UserWarning, match="has 'model.layers.1.*which the model lacks"):
        isoshard.load_pretrained(model, publish(tmp_path))


def test_only_a_transformers_model_may_leave_out_a_head_or_an_old_mask(tmp_path):
    resave(publish(tmp_path, "bert"), lambda _: {"bert.encoder.layer.0.attention.bias": torch.ones(1, 1, 4, 4)})
    model = on_meta(transformers.BertModel, build("bert").config, add_pooling_layer=False)
    with pytest.warns(UserWarning, match="which the model lacks"):
        assert "cls.predictions.bias" in isoshard.load_pretrained(model, tmp_path).unexpected_keys
    save_file(nn.Linear(2, 2).state_dict() | {"norm.weight": torch.ones(2)}, tmp_path / "plain.safetensors")
    with pytest.raises(RuntimeError, match="has 'norm.weight', which the model lacks"):
        isoshard.load_pretrained(nn.Linear(2, 2), tmp_path / "plain.safetensors")


@pytest.mark.parametrize("form", ["no head", "old names", "prefixes", "other tied name", "windows index", "one file"])
def test_files_as_people_have_them_give_the_same_weights(tmp_path, form):
    kind, file = "bert" if form == "old names" else "gpt2", tmp_path / "model.safetensors"
    state = load_file(publish(tmp_path, kind) / file.name)
    renamed = {
        "no head": lambda name: name.removeprefix("transformer."),
        "old names": lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma"),
        "prefixes": lambda name: f"module._orig_mod.{name}",
        "other tied name": lambda name: name.replace("transformer.wte", "lm_head"),
    }.get(form, str)
    state = {renamed(name): tensor.clone() for name, tensor in state.items()}
    file.unlink()
    save_file(state, file := tmp_path / "weights.safetensors")
    (tmp_path / "._weights.safetensors").write_text("macOS")
    if form == "windows index":
        index = json.dumps({"weight_map": dict.fromkeys(state, file.name)}, indent=1)
        (tmp_path / "model.safetensors.index.json").write_text(index, "utf-8-sig", newline="\r\n")
    isoshard.load_pretrained(
        model := isoshard.auto_shard(on_meta(build, kind)), file if form == "one file" else tmp_path
    )
    assert_same_bits(weights_of(model), weights_of(build(kind)))


def resave(folder, change):
    state = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(state | change(state), folder / "model.safetensors")


NORM, TABLE = "model.norm.weight", "model.embed_tokens.weight"
FAULTS = {
    r"has shape \[16\] in the model and \[15\]": lambda folder: resave(folder, lambda state: {NORM: state[NORM][1:]}),
    "torch.int8 in .* which a cast would spoil": lambda folder: resave(
        folder, lambda state: {NORM: state[NORM].char()}
    ),
    "they differ in": lambda folder: resave(
        folder, lambda s: {"lm_head.weight": s[TABLE].index_fill(0, torch.tensor(60), 1)}
    ),
    "cannot be read as safetensors": lambda folder: (folder / "model.safetensors").write_text(
        "version https://git-lfs"
    ),
    "has no safetensors file": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "holds a quantized model": lambda folder: (folder / "config.json").write_text(
        '{"quantization_config": {"bits": 4}}'
    ),
    "generation_config.json is damaged": lambda folder: (folder / "generation_config.json").write_text("[" * 100000),
}


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("cause", FAULTS)
def test_files_that_do_not_fit_are_named_on_every_rank_and_change_nothing(tmp_path, cause):
    FAULTS[cause](publish(tmp_path)) if rank() == 0 else None
    model = isoshard.auto_shard(build(seed=1))
    with pytest.raises(RuntimeError, match=cause):
        isoshard.load_pretrained(model, tmp_path)
    assert_same_bits(weights_of(model), weights_of(build(seed=1)))


@pytest.mark.ranks(2, transports=["shm"])
def test_a_name_is_looked_up_in_the_hubs_cache_and_must_be_the_same_on_all_ranks(tmp_path):
    import huggingface_hub.constants

    commit, repository = "ab" * 20, tmp_path / "models--someone--tiny"
    if rank() == 0:
        publish(repository / "snapshots" / commit, max_shard_size="8kB")
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    model = isoshard.auto_shard(on_meta())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        for name, cause in [
            (f"someone/{rank()}", "every rank the same"),
            ("someone/else", "the hub did not give it"),
            ("/no/such", "no folder"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                isoshard.load_pretrained(model, name)
        isoshard.load_pretrained(model, "someone/tiny")
    assert_same_bits(weights_of(model), weights_of(build()))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.arange(4.0), persistent=False)


class ResettableRotary(Rotary):
    def reset_parameters(self):
        self.angles = torch.arange(4.0)


def test_a_buffer_of_any_module_is_made_anew_or_named(tmp_path):
    def make(rotary):
        return nn.Sequential(OrderedDict(rotary=rotary(), layers=Perceptron(seed=1)))

    save_file(make(Rotary).state_dict(), tmp_path / "model.safetensors")
    isoshard.load_pretrained(model := wrap(on_meta(make, ResettableRotary)), tmp_path)
    assert_same_bits(all_tensors_of(model), all_tensors_of(make(Rotary)))
    with pytest.raises(RuntimeError, match="'rotary.angles' has no values.*reset_parameters"):
        isoshard.load_pretrained(wrap(on_meta(make, Rotary)), tmp_path)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.ranks(4, transports=["shm"])
def test_no_rank_holds_more_than_its_share_and_the_largest_tensor(tmp_path):
    def make(width):
        return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(8)))

    for width in (8, 2048):  # The first runs the code, whose pages count too.
        save_file(make(width).state_dict(), tmp_path / f"{width}.safetensors") if rank() == 0 else None
        model = isoshard.auto_shard(on_meta(make, width))
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")
        idle = resident_bytes("VmRSS")
        isoshard.load_pretrained(model, tmp_path / f"{width}.safetensors")
    assert resident_bytes("VmHWM") - idle < (8 / ranks() + 1) * 2048 * 2048 * 4
