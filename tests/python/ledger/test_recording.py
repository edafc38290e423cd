"""What a ledger costs, and what it knows of the set-up."""

import cProfile
import pstats
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import isoshard
from isoshard._tools import hardware
from isoshard._tools.ledger import recording
from isoshard._tools.ledger.file import Reader
from ledgers import batch_of, build, diverge, loss_of, train
from places import DATA


def train_blocks(path, count, has_root=False, is_by_variable=False):
    """With an optimizer for each block, and a teacher that is not recorded."""
    torch.manual_seed(0)
    model, teacher = (nn.Sequential(*(isoshard.fully_shard(nn.Linear(2, 2)) for _ in range(count))) for _ in range(2))
    isoshard.fully_shard(model) if has_root else None
    optimizers = [torch.optim.SGD(block.parameters()) for block in model]
    ledger = recording._Recorder(path, None, False, None) if is_by_variable else isoshard.Ledger(path, model)
    for step in range(2):
        for k in range(2):
            inputs = torch.full((1, 2), step + k / 2)
            (model(inputs) - teacher(inputs).detach()).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ledger.close()


@pytest.mark.parametrize("is_by_variable", [False, True])
def test_the_ledgers_work_is_linear_in_the_blocks_of_a_model_with_no_root(tmp_path, is_by_variable):
    def calls_for(count):
        with cProfile.Profile() as profile:
            train_blocks(tmp_path / str(count), count, is_by_variable=is_by_variable)
        # The search for optimizers asks `issubclass` of all Python's objects, whatever the model.
        callers = [facts[-1] for (*_, name), facts in pstats.Stats(profile).stats.items() if "issubclass" not in name]
        return sum(count for each in callers for (file, *_), (count, *_) in each.items() if "/_tools/ledger/" in file)

    assert calls_for(80) < 4.2 * calls_for(20)
    assert len(set(Reader(tmp_path / "80")[1].header.parameters)) == 160 * (1 + is_by_variable)


def test_blocks_with_no_root_give_the_terms_that_they_give_under_one(tmp_path):
    for has_root in (False, True):
        train_blocks(tmp_path / str(has_root), 3, has_root)
    apart, whole = (Reader(tmp_path / name)[1] for name in ("False", "True"))
    assert apart.arrays["terms"].tolist() == whole.arrays["terms"].tolist() and len(apart.arrays["terms"]) == 2
    assert apart.by_name("terms_by_parameter") == whole.by_name("terms_by_parameter")


def test_diverge_and_compare_name_the_gpu_and_nccl_as_causes(tmp_path, monkeypatch):
    """No GPU is at hand, so torch's answers about one are given here."""
    facts_of = hardware.facts_of
    monkeypatch.setattr(hardware, "facts_of", lambda _: facts_of(torch.device("cuda", 0)))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    (tmp_path / "nccl.conf").write_text("# For this cluster\nNCCL_ALGO=Ring\nNCCL_PROTO=Simple\n")
    for name, count, version in [("H100 SXM", 132, (2, 28, 9)), ("H100 PCIe", 114, (2, 30, 7))]:
        properties = SimpleNamespace(name=name, multi_processor_count=count)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, properties=properties: properties)
        monkeypatch.setattr(torch.cuda.nccl, "version", lambda version=version: version)
        train(tmp_path / str(count), steps=range(1), seed=count)
        loss_of(model := build(seed=count), batch_of(0, 0)).backward()
        isoshard.dump_gradients(model, tmp_path / f"{count}.dump")
        monkeypatch.setenv("NCCL_ALGO", "Tree")
    found = diverge(tmp_path / "132", tmp_path / "114")
    assert found.set_up == {
        "device": ("H100 SXM", "H100 PCIe"),
        "SMs": ("132", "114"),
        "NCCL": ("2.28.9", "2.30.7"),
        "NCCL_ALGO": ("Ring", "Tree"),
    }
    assert Reader(tmp_path / "114")[0].header.set_up["NCCL_PROTO"] == "Simple"
    for text in (found.explanation, " ".join(isoshard.compare(tmp_path / "132.dump", tmp_path / "114.dump").summary)):
        assert "A's has 132 SMs and B's 114" in text and "NCCL_ALGO is Ring in A and Tree in B" in text
    assert "One cause" not in diverge(DATA / "ledger-v1.jsonl", tmp_path / "114").explanation
