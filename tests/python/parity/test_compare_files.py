"""The same gradients, saved as people save them."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model

import isoshard
from isoshard.__main__ import main
from models import LanguageModel
from places import DATA
from test_compare import causes, gradients

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def sharded(tensors, path, encoding="utf-8"):
    path.mkdir()
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, path / file)
    index = json.dumps({"weight_map": places}, indent=1).replace("\n", "\r\n")
    (path / "model.safetensors.index.json").write_bytes(index.encode(encoding))


def npz(tensors, path, dtype="f4", write=np.savez):
    with path.open("wb") as file:
        write(file, **{name: None if t is None else t.numpy().astype(dtype) for name, t in tensors.items()})


def prefixed(prefix, inner=""):
    return lambda tensors, path: torch.save({prefix + n.replace(".", f".{inner}"): t for n, t in tensors.items()}, path)


NOTHING = {"frozen": None, "empty": torch.empty(0, 3)}
WRITERS = {
    "safetensors": save_file,
    "sharded": sharded,
    "sharded, byte-order mark": lambda tensors, path: sharded(tensors, path, "utf-8-sig"),
    "sharded, UTF-16": lambda tensors, path: sharded(tensors, path, "utf-16"),
    "torch": torch.save,
    "torch, reversed": lambda tensors, path: torch.save(dict(reversed(tensors.items())), path),
    "torch, pairs": lambda tensors, path: torch.save(list(tensors.items()), path),
    "torch, in a section": lambda tensors, path: torch.save({"step": 3, "model": tensors, "rng": torch.ones(2)}, path),
    "torch, None and empty": lambda tensors, path: torch.save(tensors | NOTHING, path),
    "torch, fp64 and strided": lambda tensors, path: torch.save(
        {name: t.double().t().contiguous().t() for name, t in tensors.items()}, path
    ),
    "torch, sparse": lambda tensors, path: torch.save({name: t.to_sparse() for name, t in tensors.items()}, path),
    "DDP": prefixed("module."),
    "compiled DDP": prefixed("_orig_mod.module.", "_checkpoint_wrapped_module."),
    "FSDP1": prefixed("_fsdp_wrapped_module."),
    "npz": lambda tensors, path: npz(tensors | NOTHING, path),
    "npz, compressed and big-endian": lambda tensors, path: npz(tensors, path, ">f8", np.savez_compressed),
    "checkpoint": lambda tensors, path: dcp.save(tensors, checkpoint_id=path),
    "checkpoint, in a section": lambda tensors, path: dcp.save({"model": tensors, "step": 3}, checkpoint_id=path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_the_kind_of_file_makes_no_difference(tmp_path, kind):
    tensors = gradients()
    save_file(tensors, tmp_path / "a")
    WRITERS[kind](tensors | {"up.weight": 2 * tensors["up.weight"]}, tmp_path / "b")
    report = isoshard.compare(tmp_path / "a", tmp_path / "b")
    expected = dict.fromkeys(tensors, "identical") | {"up.weight": "constant_factor"}
    assert {verdict.name: verdict.cause for verdict in report.parameters} == expected


@pytest.mark.parametrize("kind", ["safetensors", "sharded", "torch", "npz", "checkpoint"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6, 0.99])
def test_a_cut_file_exits_2_with_its_name(tmp_path, capsys, kind, kept):
    save_file(gradients(), tmp_path / "a")
    WRITERS[kind](gradients(), path := tmp_path / "b")
    file = max(path.iterdir(), key=lambda file: file.stat().st_size) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert main(["compare", str(tmp_path / "a"), str(path)]) == 2
    assert str(file) in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["torch", "npz"])
def test_a_changed_byte_in_a_file_with_checksums_is_damage(tmp_path, kind):
    WRITERS[kind](gradients(), path := tmp_path / "a")
    data = bytearray(path.read_bytes())
    data[data.index(gradients()["up.weight"].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(RuntimeError, match=f"cannot read {path}: Bad CRC"):
        isoshard.compare(path, path)


def test_files_that_are_not_plain_tensors_are_refused_by_cause(tmp_path):
    loop = {}
    loop["again"] = loop
    cases = {
        "running its code": torch.nn.Linear(2, 2),
        "nested more than": loop,
        "holds no tensor": {"step": 3},
        "has any value": {"weight": None},
        "name one parameter": {"weight": torch.ones(2), "_orig_mod.weight": torch.zeros(2)},
    }
    for cause, value in cases.items():
        torch.save(value, tmp_path / "a")
        with pytest.raises(RuntimeError, match=cause):
            isoshard.compare(tmp_path / "a", tmp_path / "a")
    torch.save(gradients(), tmp_path / "a", _use_new_zipfile_serialization=False)
    with pytest.raises(RuntimeError, match="before 1.6"):
        isoshard.compare(tmp_path / "a", tmp_path / "a")
    save_file(gradients(), tmp_path / "a", {"isoshard_gradients_version": "2"})
    with pytest.raises(RuntimeError, match="version '2'. Upgrade"):
        isoshard.compare(tmp_path / "a", tmp_path / "a")


def test_a_tied_weight_may_be_saved_under_either_name_or_both(tmp_path):
    model = LanguageModel(tied=True)
    torch.save(model.state_dict(), tmp_path / "a")
    save_model(model, tmp_path / "b")
    isoshard.save(tmp_path / "c", model)
    assert isoshard.compare(tmp_path / "a", tmp_path / "b").ok and isoshard.compare(tmp_path / "b", tmp_path / "c").ok


def test_a_dump_of_format_version_1_still_opens(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 1, bias=False))
    model[0].weight.data, model[1].weight.data = torch.arange(6.0).view(3, 2) / 7, torch.tensor([[0.5, -2.0]])
    model(torch.tensor([0, 2, 2])).sum().backward()
    isoshard.dump_gradients(model, tmp_path / "new")
    old = DATA / "gradients-v1.safetensors"
    report = isoshard.compare(old, tmp_path / "new")
    assert [(v.layer, v.cause) for v in report.parameters] == [("Embedding", "identical"), ("Linear", "identical")]
    model[1].weight.data[0, 0] = 0.51
    isoshard.dump_gradients(model, tmp_path / "new")
    assert causes(isoshard.compare(old, tmp_path / "new")) == {"1.weight": "different_weights"}


MEASURE = """
import re, sys, isoshard
from places import DATA
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
isoshard.compare(sys.argv[1], sys.argv[1])
before = peak()
for path in sys.argv[2:]:
    isoshard.compare(path, path)
    print(peak() - before)
"""


@pytest.mark.slow
def test_memory_stays_near_two_of_the_largest_tensor(tmp_path):
    tensors = {f"layer{index}.weight": torch.full((2048, 2048), index + 0.5) for index in range(10)}
    kinds = ["safetensors", "torch", "npz", "checkpoint"]
    save_file(gradients(), tmp_path / "small")
    for kind in kinds:
        WRITERS[kind](tensors, tmp_path / kind)
    command = [sys.executable, "-c", MEASURE, *(tmp_path / name for name in ["small", *kinds])]
    # Otherwise glibc keeps some freed tensors, more in one run than in another.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
    peaks = list(map(int, subprocess.check_output(command, env=environment).split()))
    # Torch's checkpoint reader makes copies of its own.
    limits = [count * tensors["layer0.weight"].nbytes for count in (3, 3, 3, 7)]
    assert all(peak < limit for peak, limit in zip(peaks, limits, strict=True)), peaks


class Options(dict):
    pass


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.file))


def test_options_beside_the_tensors_are_left_out_and_none_of_their_code_runs(tmp_path):
    beside = {"arguments": argparse.Namespace(lr=0.1), "options": Options(a=1), "trap": Trap(tmp_path / "sprung")}
    beside |= {"best": np.float64(0.5), "generator": np.random.get_state()}
    torch.save(gradients(), tmp_path / "a")
    torch.save({"state_dict": gradients(), **beside}, tmp_path / "b")
    report = isoshard.compare(tmp_path / "a", tmp_path / "b", exact=True)
    assert report.ok and len(report.parameters) == len(gradients()) and "argparse.Namespace" in report.assumptions[-1]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("prefixes", [("", "model."), ("base_model.model.", ""), ("_forward_module.net.", "model.")])
def test_names_that_differ_by_a_wrapper_are_matched(tmp_path, prefixes):
    torch.save({prefixes[0] + name: value for name, value in gradients().items()}, tmp_path / "a")
    adapted = {
        prefixes[1] + name.replace(".weight", ".base_layer.weight"): value for name, value in gradients().items()
    }
    torch.save(adapted, tmp_path / "b")
    report = isoshard.compare(tmp_path / "a", tmp_path / "b")
    assert report.ok and len(report.parameters) == len(gradients()) and "are read as" in report.assumptions[-1]


def test_a_dump_and_a_page_replace_only_their_own_kind(tmp_path):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    save_model(model, weights := tmp_path / "model.safetensors")
    before = weights.read_bytes()
    (tmp_path / "link").symlink_to(weights)
    for file in (weights, tmp_path / "link"):
        with pytest.raises(RuntimeError, match="exists, and is not a dump"):
            isoshard.dump_gradients(model, file)
        with pytest.raises(RuntimeError, match="exists, and is not a page"):
            isoshard.Parity({}).write_html(file)
    assert weights.read_bytes() == before
    shutil.copy(DATA / "gradients-v1.safetensors", dump := tmp_path / "dump")
    isoshard.dump_gradients(model, dump)
    assert {verdict.name for verdict in isoshard.compare(dump, dump).parameters} == {"weight", "bias"}
