"""A load reads and verifies only the pieces that it needs, and a save writes each once."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import isoshard
from checks import assert_same_bits, weights_of, wrap
from isoshard._checkpoints import reading
from models import LanguageModel
from places import DATA

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def wide(seed):
    """Its pieces are large enough to be read as bare values."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 250), nn.Linear(256, 250))


def save_trained(folder):
    model = wrap(wide(1))
    isoshard.save(folder, model, isoshard.AdamW(model.parameters()))


def flip_at(file, share):
    content = bytearray(file.read_bytes())
    content[int(len(content) * share)] ^= 1
    file.write_bytes(content)


def load_wide(folder, dtype):
    model = wrap(wide(0).to(dtype))
    isoshard.load(folder, model, isoshard.AdamW(model.parameters()))
    assert_same_bits(weights_of(model), weights_of(wide(1).to(dtype)))


@pytest.mark.parametrize("count, dtype", [(2, torch.float32), (3, torch.float32), (2, torch.bfloat16)])
def test_large_pieces_load_on_other_ranks_in_other_dtypes_and_in_stock_pytorch(cluster, tmp_path, count, dtype):
    cluster.run(save_trained, 2, folder=tmp_path)
    cluster.run(load_wide, count, folder=tmp_path, dtype=dtype)
    dcp.load(state := {"model": wide(0).state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    assert_same_bits(state["model"], wide(1).state_dict())


@pytest.mark.parametrize("most_held", [0, 1 << 30])
def test_only_what_is_asked_for_is_read_and_all_of_that_is_verified_first(tmp_path, monkeypatch, most_held):
    monkeypatch.setattr(reading, "MOST_HELD_BYTES", most_held)
    save_trained(tmp_path)
    flip_at(file := next(tmp_path.glob("*.distcp")), 0.9)
    isoshard.load(tmp_path, model := wide(0))
    assert_same_bits(weights_of(model), weights_of(wide(1)))
    with pytest.raises(RuntimeError, match="was altered"):
        isoshard.load(tmp_path, model, isoshard.AdamW(model.parameters()))
    flip_at(file, 0.3)  # In the second layer.
    with pytest.raises(RuntimeError, match="was altered"):
        isoshard.load(tmp_path, model := wide(0))
    assert_same_bits(weights_of(model), weights_of(wide(0)))


@pytest.mark.parametrize("field", range(3))
@pytest.mark.parametrize("change", [-64, 4, 1 << 40])
def test_a_wrong_number_in_the_manifest_gives_no_wrong_weights(tmp_path, field, change):
    isoshard.save(tmp_path, wide(1))
    content = json.loads((file := tmp_path / "isoshard-manifest.json").read_text())
    next(entry for entry in content["files"].values() if "pieces" in entry)["pieces"][0][field] += change
    file.write_text(json.dumps(content))
    with pytest.raises(RuntimeError, match="was altered|does not list"):
        isoshard.load(tmp_path, wide(0))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_replicas_and_tied_weights_are_written_once(tmp_path, strategy):
    def build(seed):
        model = wide(seed)
        model[1].weight = model[0].weight
        return model

    isoshard.save(tmp_path, wrap(build(1), strategy))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * 256 * 250 * 4
    isoshard.load(tmp_path, untied := wide(0))
    assert_same_bits(untied.state_dict(), build(1).state_dict())


def test_views_empty_tensors_and_every_dtype_come_back(tmp_path):
    def build(seed):
        values, model = torch.randn(300, 300, generator=torch.Generator().manual_seed(seed)), nn.Module()
        buffers = [values.t(), values[::2], values[100:], values[0, 0], values[:0], values[:, :0], values > 0]
        buffers += [values.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.int64)]
        for number, buffer in enumerate([*buffers, torch.complex(values, values).conj()]):
            model.register_buffer(f"b{number}", buffer)
        return model

    isoshard.save(tmp_path, build(1))
    isoshard.load(tmp_path, model := build(0))
    for loaded, expected in zip(model.buffers(), build(1).buffers(), strict=True):
        assert loaded.tolist() == expected.tolist()


def test_a_checkpoint_of_format_version_2_still_loads():
    import transformers

    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=8192, n_positions=1, n_embd=2, n_layer=0, n_head=1)
    )
    assert isoshard.load(DATA / "checkpoint-v2", model) == {"step": 7}
    assert model.lm_head.weight.flatten().tolist() == list(range(16384))


def test_a_checkpoint_of_version_1_is_still_verified_and_can_be_replaced(tmp_path):
    shutil.copytree(DATA / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    flip_at(next(tmp_path.glob("*.distcp")), 0.5)
    with pytest.raises(RuntimeError, match="was altered"):
        isoshard.load(tmp_path, nn.Linear(2, 3))
    isoshard.save(tmp_path, LanguageModel(layers=1), extra=2)
    assert isoshard.load(tmp_path, LanguageModel(layers=1)) == 2 and len(list(tmp_path.iterdir())) == 3
