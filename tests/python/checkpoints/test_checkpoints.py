"""Checkpoints move between rank counts, strategies and libraries, and damage is named before anything changes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import isoshard
from checks import assert_same_bits, rank, run_backwards, weights_of, whole, wrap
from isoshard._checkpoints.unpickling import load_index
from models import LanguageModel
from places import DATA
from training import Trainee, fingerprint, train


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return cluster.run(train, 0, until=6)[0]


@pytest.fixture(scope="module")
def saved(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    cluster.run(train, 4, until=2, save=folder)
    return folder


@pytest.mark.parametrize(
    "count, strategy, transport",
    [(0, "full", "auto"), (2, "replicate", "shm"), (3, "full", "shm"), (3, "zero2", "c10d")],
)
def test_resuming_on_fewer_ranks_gives_the_same_weights_and_logs(
    cluster, undisturbed, saved, count, strategy, transport
):
    assert all(r == undisturbed for r in cluster.run(train, count, transport, until=6, strategy=strategy, resume=saved))


def test_resuming_on_more_ranks_again_and_again(cluster, undisturbed, tmp_path):
    cluster.run(train, 0, until=0, save=tmp_path)
    for count, strategy, until in [(1, "full", 1), (2, "replicate", 3), (3, "full", 4), (4, "full", 6)]:
        results = cluster.run(train, count, until=until, strategy=strategy, resume=tmp_path, save=tmp_path)
    assert results[0] == undisturbed
    assert len(list(tmp_path.iterdir())) == 4 + 2


def test_a_checkpoint_of_format_version_1_still_loads():
    layer = isoshard.fully_shard(nn.Linear(2, 3))
    optimizer = isoshard.AdamW(layer.parameters())
    assert isoshard.load(DATA / "checkpoint-v1", layer, optimizer) == {"step": 7}
    assert whole(layer.weight).tolist() == [[0, 1], [2, 3], [4, 5]]
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    assert whole(optimizer.state[layer.bias]["exp_avg"]).tolist() == [0.5] * 3


def test_a_checkpoint_with_every_section_still_loads():
    layers = [isoshard.fully_shard(nn.Linear(2, 3)) for _ in range(2)]
    layers[0].register_buffer("table", torch.zeros(2), persistent=False)
    layers[0].to_empty(device="cpu")
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in layers]
    extra = isoshard.load(DATA / "checkpoint-v1-lists", layers, optimizers)
    assert [whole(layer.bias).tolist() for layer in layers] == [[0, 1, 2], [3, 4, 5]]
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == [0.5, 0.25]
    assert whole(extra["average"]).tolist() == [0, 2, 4] and layers[0].table.tolist() == [7, 8]


def built_with(library, seed):
    model = LanguageModel(tied=True, seed=seed)
    for module in [*model.blocks, model]:
        (isoshard if library == "isoshard" else fsdp).fully_shard(module)
    return model, (isoshard if library == "isoshard" else torch.optim).AdamW(model.parameters(), lr=0.1 / (1 + seed))


def state_of(model, optimizer):
    moments = {name: whole(optimizer.state[p]["exp_avg_sq"]).tolist() for name, p in model.named_parameters()}
    steps = [optimizer.state[p]["step"].item() for p in model.parameters()]
    return {n: w.tolist() for n, w in weights_of(model).items()}, moments, steps, optimizer.param_groups[0]["lr"]


def step_and_save(folder, library, nested=False):
    model, optimizer = built_with(library, seed=0)
    for _ in range(2):
        run_backwards(model)
        optimizer.step()
    if library == "isoshard":
        isoshard.save(folder, model, optimizer)
    else:
        model_state, optimizer_state = get_state_dict(model, optimizer)
        state = {"model": model_state, "optim" if nested else "optimizer": optimizer_state}
        dcp.save({"app": state} if nested else state, checkpoint_id=folder)
    return state_of(model, optimizer)


def load_with(folder, library, loader):
    model, optimizer = built_with(library, seed=1)
    if loader == "isoshard":
        isoshard.load(folder, model, optimizer)
    else:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state_of(model, optimizer)


@pytest.mark.parametrize(
    "saver, nested, library, loader",
    [
        ("isoshard", False, "stock", "stock"),
        ("isoshard", False, "stock", "isoshard"),
        ("stock", False, "isoshard", "isoshard"),
        ("stock", True, "isoshard", "isoshard"),
        ("stock", False, "isoshard", "stock"),
    ],
)
def test_checkpoints_move_between_stock_fsdp2_and_isoshard(cluster, tmp_path, saver, nested, library, loader):
    expected = cluster.run(step_and_save, 2, folder=tmp_path, library=saver, nested=nested)[0]
    assert cluster.run(load_with, 3, folder=tmp_path, library=library, loader=loader)[0] == expected


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("section", [None, "model", "network"])
def test_wrapper_prefixes_sections_and_dtypes_make_no_difference(tmp_path, prefix, section):
    source, model = LanguageModel(seed=1).bfloat16(), wrap(LanguageModel())
    state = {prefix + name: value for name, value in source.state_dict().items()}
    dcp.save({section: state, "extra": {"step": 3}} if section else state, checkpoint_id=tmp_path, no_dist=True)
    assert isoshard.load(tmp_path, torch.compile(model)) == ({"step": 3} if section else None)
    assert_same_bits(weights_of(model), weights_of(source.float()))


def test_extra_comes_back_as_it_was(tmp_path):
    extra = {1: [], "a.b": {"c": (None, 2**80)}, "a": {"b": {}}, "rng": torch.get_rng_state()}
    isoshard.save(tmp_path, wrap(nn.Linear(1, 1)), extra=extra)
    loaded = isoshard.load(tmp_path, wrap(nn.Linear(1, 1)))
    assert torch.equal(loaded.pop("rng"), extra.pop("rng")) and loaded == extra


def error_of_loading(folder):
    model = wrap(Trainee(seed=1))
    before = fingerprint(model)
    optimizer = isoshard.AdamW(model.parameters())
    with pytest.raises(RuntimeError) as error:
        isoshard.load(folder, model, optimizer)
    assert fingerprint(model) == before and not optimizer.state
    return str(error.value)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-9])


@pytest.mark.parametrize(
    "pattern, damage, word",
    [
        *[
            (pattern, damage, word)
            for pattern in (".metadata", "__3_*")
            for damage, word in ((flip_a_bit, "was altered"), (truncate, "is truncated"), (Path.unlink, "is missing"))
        ],
        ("*.json", truncate, "is damaged"),
    ],
)
def test_a_damaged_file_is_named_on_every_rank_before_any_weight_changes(
    cluster, saved, tmp_path, pattern, damage, word
):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    damage(file := next(tmp_path.glob(pattern)))
    assert all(f"{file} {word}" in error for error in cluster.run(error_of_loading, 2, folder=tmp_path))


def test_a_manifest_may_be_resaved_by_an_editor_but_not_be_from_the_future(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    manifest = next(tmp_path.glob("*.json"))
    text = manifest.read_text()
    manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert isoshard.load(tmp_path, wrap(Trainee()))["sampler"]["next_step"] == 2
    manifest.write_text(json.dumps(json.loads(text) | {"version": 3}))
    assert "has version 3" in error_of_loading(tmp_path)


def test_a_truncated_stock_checkpoint_is_named_too(tmp_path):
    dcp.save({"model": Trainee().state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    truncate(tmp_path / "__0_0.distcp")
    assert "__0_0.distcp is truncated" in error_of_loading(tmp_path)


def test_a_checkpoint_that_does_not_fit_changes_nothing(saved, tmp_path):
    assert "there is no checkpoint" in error_of_loading(tmp_path / "absent")
    wider = Trainee()
    wider.late = nn.Parameter(torch.ones(2, 22))
    isoshard.save(tmp_path, wider)
    assert re.search(r"'late' has shape \[1, 22\] in the model and \[2, 22\]", error_of_loading(tmp_path))
    isoshard.save(tmp_path, LanguageModel(layers=2))
    assert "the model has 'late' and 2 more" in error_of_loading(tmp_path)
    isoshard.save(tmp_path, plain := Trainee())
    assert "holds 0 optimizers" in error_of_loading(tmp_path)
    isoshard.save(tmp_path, plain, torch.optim.SGD(plain.parameters()))
    assert "has no 'betas', so it was not a AdamW" in error_of_loading(tmp_path)


@pytest.mark.ranks(2, transports=["shm"])
def test_ranks_that_name_different_folders_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match="different folders"):
        isoshard.save(tmp_path / str(rank()), wrap(Trainee()))


@pytest.mark.ranks(4, transports=["shm"])
def test_no_rank_reads_or_writes_more_than_its_share(tmp_path):
    model = wrap(nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        isoshard.save(tmp_path, model)
        isoshard.load(tmp_path, model)
    shard_bytes = 256 * 256 * 4 // 4
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= shard_bytes
    assert all(file.stat().st_size < 1.1 * 4 * shard_bytes for file in tmp_path.iterdir())


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_pickle_from_an_earlier_release_finds_its_classes(weights_only):
    names = {"optim": "AdamW", "policies": "MixedPrecisionPolicy", "sampler": "MicroBatchSampler", "controls": "Stats"}
    names |= {"api.statistics": "Stats", "precision.policies": "MixedPrecisionPolicy", "parity.report": "Verdict"}
    names |= {"reproducible.auditing": "Finding", "parity.set_ups": "SetUp", "training.optim": "AdamW"}
    for module, name in names.items():
        assert load_index(f"cisoshard._{module}\n{name}\n.".encode(), weights_only) is getattr(isoshard, name)
