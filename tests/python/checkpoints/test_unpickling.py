"""Reading a checkpoint runs none of its code, and what training scripts usually save still loads."""

import argparse
import array
import collections
import datetime
import io
import os
import pickle
import random
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

import isoshard
from checks import rank, whole, wrap
from isoshard.__main__ import main
from isoshard._checkpoints import receipts
from test_quantized_checkpoints import build
from test_runs import batches_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Call:
    """Unpickling it calls the function, and gives the result that state."""

    def __init__(self, function, *arguments, state=None):
        self._recipe = function, arguments, state

    def __reduce__(self):
        return self._recipe


@dataclass
class Options:
    rate: float


def round_trip(folder, extra, **options):
    isoshard.save(folder, layer := nn.Linear(2, 2), extra=extra)
    return isoshard.load(folder, layer, **options)


def save_stock_with_piece(folder, content):
    dcp.save({"model": nn.Linear(2, 2).state_dict()}, checkpoint_id=folder, no_dist=True)
    index = pickle.loads((folder / ".metadata").read_bytes())
    place = index.storage_data[MetadataIndex("model.weight", (0, 0))]
    place.relative_path, place.offset, place.length = "__1_0.distcp", 0, len(content)
    (folder / place.relative_path).write_bytes(content)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def archive_of(value, **options):
    torch.save(value, content := io.BytesIO(), **options)
    return content.getvalue()


@pytest.mark.parametrize("where", ["index", "piece", "bare pickle", "old archive"])
def test_no_reader_runs_a_stock_checkpoints_code(tmp_path, capsys, where):
    code, folder = Call(os.mkdir, str(tmp_path / "mark")), tmp_path / "step-00000001"
    contents = {
        "bare pickle": pickle.dumps(code),
        "old archive": archive_of(code, _use_new_zipfile_serialization=False),
    }
    save_stock_with_piece(folder, contents.get(where, archive_of(code)))
    if where == "index":
        (folder / ".metadata").write_bytes(pickle.dumps(code))
    words = "was altered" if where in contents else "holds posix.mkdir"
    with pytest.raises(RuntimeError, match=words):
        isoshard.load(folder, nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match=words):
        isoshard.Checkpoints(tmp_path, signals=()).load_latest(nn.Linear(2, 2))
    for command in (["compare", folder, folder], ["export", folder, tmp_path / "out.safetensors"]):
        assert main(list(map(str, command))) == 2 and words in capsys.readouterr().err
    isoshard.save(folder, nn.Linear(2, 2))  # It reads the index that it replaces.
    assert not (tmp_path / "mark").exists()


def test_a_receipt_runs_no_code(tmp_path):
    (tmp_path / "receipt-1").write_bytes(pickle.dumps(Call(os.mkdir, str(tmp_path / "mark"))))
    with pytest.raises(pickle.UnpicklingError, match="posix.mkdir"):
        receipts.collect(tmp_path, 2, threading.Event())
    assert not (tmp_path / "mark").exists()


def test_what_is_allowed_leads_to_nothing_else(tmp_path):
    code = Call(os.mkdir, str(mark := tmp_path / "mark"))
    for extra, name in [
        (np.array([code], dtype=object), "posix.mkdir"),
        (Call(torch.storage._load_from_bytes, pickle.dumps(code)), "torch.storage._load_from_bytes"),
        (Call(getattr, mark, "mkdir"), "builtins.getattr"),
        (Call(eval, "1"), "builtins.eval"),
        (Call(np.ndarray, (1,), "O", bytes(8)), "a call of numpy.ndarray"),
        (Call(isoshard.Ledger, str(mark)), "isoshard.*Ledger"),
        (Call(isoshard.save, str(mark)), "isoshard.*save"),
    ]:
        with torch.serialization.safe_globals([getattr]), pytest.raises(RuntimeError, match=f"holds {name}"):
            round_trip(tmp_path / "run", extra)
    assert not mark.exists()


def test_a_dtype_cannot_hide_that_it_holds_objects(tmp_path):
    forged = Call(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))
    assert round_trip(tmp_path, forged).hasobject


@pytest.mark.parametrize("kind", [Metadata, argparse.Namespace])
def test_an_index_cannot_change_a_class(tmp_path, kind):
    sets_attribute = f"c{kind.__module__}\n{kind.__name__}\n(N(Vplanted\nI1\ndtb.".encode()
    (tmp_path / ".metadata").write_bytes(sets_attribute)
    with pytest.raises(RuntimeError):
        isoshard.load(tmp_path, nn.Linear(2, 2))
    assert not hasattr(kind, "planted")


@pytest.mark.ranks(2, transports=["shm"])
def test_another_class_is_named_on_every_rank_and_loads_when_trusted(tmp_path):
    checkpoints, model = isoshard.Checkpoints(tmp_path, signals=()), wrap(nn.Linear(2, 2))
    checkpoints.save(1, model, extra=1)
    checkpoints.save(2, model, extra=[Options(0.5), model.weight.detach()])
    with pytest.raises(RuntimeError, match="^isoshard: .* holds test_unpickling.Options, .*weights_only=False"):
        checkpoints.load_latest(model)
    options, weight = checkpoints.load_latest(model, weights_only=False)
    assert options == Options(0.5) and torch.equal(whole(weight), whole(model.weight))
    with torch.serialization.safe_globals([Options]):
        assert checkpoints.load_latest(model)[0] == Options(0.5)


def test_an_index_with_another_class_loads_when_trusted(tmp_path):
    dcp.save({"model": (layer := nn.Linear(2, 2)).state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    for note, is_plain in [(argparse.Namespace(seen={1}), True), (Options(1), False)]:
        index.note = note
        (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
        if not is_plain:
            with pytest.raises(RuntimeError, match=".metadata holds test_unpickling.Options"):
                isoshard.load(tmp_path, layer)
        isoshard.load(tmp_path, other := nn.Linear(2, 2), weights_only=is_plain)
        assert torch.equal(other.weight, layer.weight)


def test_plain_values_and_trainers_states_load(tmp_path):
    import transformers

    optimizer = torch.optim.AdamW(nn.Linear(2, 2).parameters())
    schedules = torch.optim.lr_scheduler
    parts = [schedules.LambdaLR(optimizer, lambda step: 1), schedules.MultiStepLR(optimizer, [3])]
    extra = {
        "values": [{1}, frozenset({2}), b"", b"\xff", bytearray(b"a"), 1j, range(3), slice(1), ..., 2**80, float],
        "containers": [collections.deque([1], 4), collections.defaultdict(list, a=[1]), collections.Counter("aab")],
        "arguments": argparse.Namespace(out=Path("run"), dtype=torch.bfloat16, device=torch.device("cpu")),
        "times": [datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)],
        "schedules": [schedules.SequentialLR(optimizer, parts, [2]).state_dict()],
        "plateau": schedules.ReduceLROnPlateau(optimizer).state_dict(),
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
        "trainer": vars(transformers.TrainerState()),
        "torch": [torch.__version__, torch.Size([2]), torch.strided],
        "array": array.array("d", [1.5]),
        "python": random.getstate(),
        "ours": [isoshard.CPUOffloadPolicy(), isoshard.stats(wrap(nn.Linear(2, 2))), isoshard.Verdict],
    }
    assert round_trip(tmp_path, extra) == extra
    assert round_trip(tmp_path, io.BytesIO(b"losses")).getvalue() == b"losses"


def test_numpys_arrays_and_all_generators_load(tmp_path):
    record = np.dtype([("a", ">i2"), ("b", "f4", (2,)), ("c", "O")], align=True)
    arrays = [np.arange(6.0).reshape(2, 3).T, np.ones(2), np.array(["ab"]), np.array([{"a": 1}, None]), np.int8(3)]
    arrays += [np.array([(1, (2, 3), "x")], record), np.array(["2020-01-02"], "M8[D]"), np.float64(2), np.str_("a")]
    for loaded, saved in zip(round_trip(tmp_path, arrays), arrays, strict=True):
        np.testing.assert_array_equal(loaded, saved, strict=True)

    kinds = np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64
    generators = [*(np.random.Generator(kind(1)) for kind in kinds), np.random.RandomState(1), random.Random(1)]
    loaded, own, legacy = round_trip(tmp_path, (generators, torch.Generator().manual_seed(3), np.random.get_state()))
    assert [each.random() for each in loaded] == [each.random() for each in generators]
    assert own.initial_seed() == 3 and np.array_equal(legacy[1], np.random.get_state()[1])


def test_our_sampler_and_optimizer_load_as_objects(tmp_path):
    layer, sampler = nn.Linear(2, 2), isoshard.MicroBatchSampler(range(12), 2, 2, seed=3)
    loaded, optimizer = round_trip(tmp_path, (sampler, isoshard.AdamW(layer.parameters(), lr=0.5)))
    assert batches_of(loaded, 2) == batches_of(sampler, 2) and optimizer.param_groups[0]["lr"] == 0.5


def test_export_finds_torchaos_classes_by_itself(tmp_path):
    isoshard.save(tmp_path, nn.Sequential(*(build(kind, 1) for kind in ("int4", "nf4", "int8 training"))))
    subprocess.run([sys.executable, "-m", "isoshard", "export", tmp_path, tmp_path / "out.safetensors"], check=True)


@pytest.mark.ranks(1, 2, transports=["shm"])
def test_a_sharded_extra_of_the_first_release_loads_only_if_it_was_saved_whole(tmp_path):
    layer = nn.Linear(2, 4)
    state = {"model": {name: value.clone() for name, value in layer.state_dict().items()}}
    content = archive_of({"average": wrap(layer).bias.detach()})
    if rank() == 0:
        state["isoshard_extra"] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    dist.barrier()
    if dist.get_world_size() == 1:
        assert torch.equal(whole(isoshard.load(tmp_path, layer)["average"]), state["model"]["bias"])
    else:
        with pytest.raises(RuntimeError, match=r"only rank 0's shard of extra\['average'\]"):
            isoshard.load(tmp_path, layer)
