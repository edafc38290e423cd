"""A run removes only what it wrote, never starts again by accident, and trusts nothing that it cannot verify."""

import re
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import isoshard
from checks import rank, whole
from isoshard.__main__ import main
from places import DATA
from test_interrupted_saves import model_of, version_in
from test_series import save_steps, steps_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def latest_in(folder):
    return isoshard.Checkpoints(folder, signals=()).load_latest(model_of(0))


def batches_of(sampler, until):
    steps = sampler.steps(DataLoader(range(12), batch_sampler=sampler), until)
    return [batch.tolist() for step in steps for batch in step.batches]


def save_stock(folder, version):
    state = {"0.weight": torch.full((16, 16), float(version)), "0.bias": torch.full((16,), float(version))}
    dcp.save({"model": state, "extra": {"step": version}}, checkpoint_id=folder, no_dist=True)


def test_rotation_leaves_the_users_files_folders_and_checkpoints(tmp_path):
    names = ["2/samples.txt", "2/more/a.png", "2/__0_0.old.distcp", "3/isoshard-manifest.old.json", "9/model.bin"]
    for name in names:
        (file := tmp_path / f"step-0000000{name}").parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    (tmp_path / "step-00000008").mkdir()
    save_stock(tmp_path / "step-00000000", 0)
    isoshard.save(tmp_path / "step-00000001", model_of(1))
    before = files_in(tmp_path)
    save_steps(tmp_path, [2, 3, 4, 5], keep=1)
    assert files_in(tmp_path) == before | files_in(tmp_path / "step-00000005")
    assert (tmp_path / "step-00000008").exists() and not (tmp_path / "step-00000004").exists()


def test_a_fresh_run_neither_replaces_nor_rotates_an_old_one_even_after_it_resumes(tmp_path):
    save_steps(tmp_path, [1, 2])
    old = files_in(tmp_path)
    with pytest.raises(RuntimeError, match="isoshard: .*step-00000002 holds a checkpoint that this run did not save"):
        save_steps(tmp_path, [2])
    save_steps(tmp_path, [3, 4, 5], keep=2)
    assert steps_in(tmp_path) == [1, 2, 4, 5]
    save_steps(tmp_path, [5, 6], resumes=True, keep=1)
    assert files_in(tmp_path) == old | files_in(tmp_path / "step-00000006")


@pytest.mark.parametrize("source, left", [("run/step-00000002", [3]), ("link", [3]), ("copy/step-00000002", [1, 2, 3])])
def test_a_run_also_goes_on_from_a_step_of_its_folder_that_load_was_given(tmp_path, source, left):
    save_steps(run := tmp_path / "run", [1, 2])
    (tmp_path / "link").symlink_to(run / "step-00000002")
    shutil.copytree(run, tmp_path / "copy")
    isoshard.load(tmp_path / source, model := model_of(0))
    isoshard.Checkpoints(run, keep=1, signals=()).save(3, model, background=False)
    assert steps_in(run) == left


@pytest.mark.parametrize("step, with_optimizer", [(1, False), (1, True), (2, False), (2, True)])
def test_load_continues_a_run_only_from_its_newest_step_with_the_optimizer(tmp_path, step, with_optimizer):
    optimizer, old = isoshard.AdamW((model := model_of(0)).parameters()), isoshard.Checkpoints(tmp_path, signals=())
    for each in (1, 2):
        old.save(each, model, optimizer, background=False)
    isoshard.load(tmp_path / f"step-{step:08}", model, optimizer if with_optimizer else None)
    for each in (8, 9):
        isoshard.Checkpoints(tmp_path, keep=1, signals=()).save(each, model, optimizer, background=False)
    assert steps_in(tmp_path) == ([9] if step == 2 and with_optimizer else [1, 2, 8, 9])


def test_a_rollback_goes_on_once_the_later_steps_are_removed(tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    isoshard.load(tmp_path / "step-00000001", model := model_of(0))
    checkpoints = isoshard.Checkpoints(tmp_path, keep=1, signals=())
    with pytest.raises(RuntimeError, match="remove the later steps"):
        checkpoints.save(2, model)
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"step-{step:08}")
    checkpoints.save(2, model, background=False)
    assert steps_in(tmp_path) == [2]


def test_another_runs_step_does_not_stand_in_for_a_damaged_one(tmp_path):
    save_steps(tmp_path, [1])
    save_steps(tmp_path, [2])
    (tmp_path / "step-00000002/.metadata").unlink()
    with pytest.raises(RuntimeError, match="step 2 .* is damaged, and step 1 is another run's"):
        latest_in(tmp_path)


@pytest.mark.parametrize("save", [save_stock, lambda folder, step: isoshard.save(folder, model_of(step))])
def test_a_damaged_checkpoint_that_the_run_did_not_save_is_not_replaced(tmp_path, save):
    save_steps(tmp_path, [1])
    save(tmp_path / "step-00000002", 2)
    next(tmp_path.glob("step-00000002/*.distcp")).write_bytes(b"")
    with pytest.warns(UserWarning, match="truncated"), pytest.raises(RuntimeError, match="this run did not save"):
        save_steps(tmp_path, [2], resumes=True)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_run_does_not_start_again_because_rank_0_lacks_its_folder(tmp_path):
    isoshard.Checkpoints(tmp_path / "1", signals=()).save(5, model_of(5), background=False)
    with pytest.raises(RuntimeError, match="has step 5, which rank 0 does not see"):
        latest_in(tmp_path / str(rank()))


def test_a_checkpoint_that_a_run_starts_from_is_not_its_own(tmp_path):
    isoshard.save(tmp_path / "step-00000000", model_of(0), extra=0)
    save_steps(tmp_path, [1, 2], resumes=True, keep=1)
    assert steps_in(tmp_path) == [0, 2]


@pytest.mark.parametrize("fixture", ["run-v2", "run-v2-named"])
def test_a_released_run_resumes_whole_and_its_steps_are_rotated(tmp_path, fixture):
    shutil.copytree(DATA / fixture, tmp_path, dirs_exist_ok=True)
    for step, left in [(3, [2, 3]), (4, [3, 4])]:
        layer = isoshard.fully_shard(nn.Linear(2, 3))
        optimizer, checkpoints = isoshard.AdamW(layer.parameters()), isoshard.Checkpoints(tmp_path, 2, signals=())
        extra = checkpoints.load_latest(layer, optimizer)
        assert checkpoints.step == step - 1 and whole(layer.bias).tolist() == [2, 2, 2]
        assert optimizer.param_groups[0]["lr"] == 0.25
        checkpoints.save(step, layer, optimizer, extra, background=False)
        assert steps_in(tmp_path) == left
    (sampler := isoshard.MicroBatchSampler(range(12), 2, 2, shuffle=False)).load_state_dict(extra["sampler"])
    assert batches_of(sampler, 3) == [[8, 9], [10, 11]]
    assert extra["numpy"].random() == np.random.default_rng(7).random()
    assert extra["policy"] == isoshard.MixedPrecisionPolicy(torch.bfloat16)


def test_the_first_releases_checkpoint_opens_whole_with_its_samplers_state():
    layer, sampler = isoshard.fully_shard(nn.Linear(2, 3)), isoshard.MicroBatchSampler(range(12), 2, 2, seed=5)
    extra = isoshard.load(DATA / "checkpoint-v1-objects", layer, optimizer := isoshard.AdamW(layer.parameters()))
    assert whole(layer.bias).tolist() == [2, 2, 2] and optimizer.state[layer.bias]["step"] == 1
    assert extra["numpy"].random() == np.random.default_rng(7).random() and extra["arguments"].rate == 0.25
    assert extra["policy"] == isoshard.MixedPrecisionPolicy(torch.bfloat16)
    assert extra["objects"].next_step == 4
    sampler.load_state_dict(extra["sampler"])
    assert batches_of(sampler, 6) == [[9, 1], [5, 8], [2, 3], [4, 6]]  # As that release went on.


@pytest.mark.parametrize(
    "path, words",
    [
        ("runs/one/step-00000001", "step-00000001 is a checkpoint"),
        ("runs", "one/step-00000001 is a checkpoint"),
        ("saved/latest", "latest is a checkpoint"),
        ("saved", "latest is a checkpoint"),
        ("titan", "step-500 is a checkpoint"),
        ("trainer", "checkpoint-5 is a checkpoint"),
        ("link", "link is a link to .*, which is not there"),
        ("link/run", "link is a link to"),
        ("linked-step", "step-00000002 is a link to"),
        ("trainer/checkpoint-5/trainer_state.json", "is a file"),
        ("bare", "No checkpoint in .* is whole"),
    ],
)
def test_a_folder_that_may_hold_the_run_is_not_taken_for_a_new_one(tmp_path, path, words):
    for name in ("runs/one", "linked-step", "bare"):
        save_steps(tmp_path / name, [1])
    isoshard.save(tmp_path / "saved/latest", model_of(1))
    save_stock(tmp_path / "titan/step-500", 1)
    (tmp_path / "trainer/checkpoint-5").mkdir(parents=True)
    (tmp_path / "trainer/checkpoint-5/trainer_state.json").touch()
    for name in ("link", "linked-step/step-00000002"):
        (tmp_path / name).symlink_to(tmp_path / "not-mounted")
    for name in (".metadata", "isoshard-manifest.json"):
        (tmp_path / "bare/step-00000001" / name).unlink()
    with pytest.raises(RuntimeError, match=f"(?s)^isoshard: .*{words}"):
        latest_in(tmp_path / path)


def test_a_folder_with_other_files_or_a_killed_first_save_is_a_new_run(tmp_path):
    (tmp_path / "step-00000001/.isoshard-staging-whole-0123456789ab").mkdir(parents=True)
    for name in ("step-00000001/__0_0.0123456789ab.distcp", "step-00000001/isoshard-manifest.next.json", ".metadata"):
        (tmp_path / name).touch()
    assert latest_in(tmp_path) is None and latest_in(tmp_path / "not/yet") is None


def test_a_lost_manifest_is_damage_unless_the_user_waives_that(tmp_path, capsys):
    save_steps(tmp_path, [1, 2])
    (newest := tmp_path / "step-00000002").joinpath("isoshard-manifest.json").unlink()
    with pytest.warns(UserWarning, match="has lost its manifest"):
        assert latest_in(tmp_path) == 1
    assert main(["export", str(newest), str(tmp_path / "out.safetensors")]) == 2
    assert "has lost its manifest" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="To load it all the same") as error:
        version_in(newest)
    (waiver := newest / re.search(r"file \S+/(\S+)$", str(error.value))[1]).touch()
    assert version_in(newest) == latest_in(tmp_path) == 2

    isoshard.save(newest, model_of(3))
    (newest / "isoshard-manifest.json").unlink()
    with pytest.warns(UserWarning, match="has lost its manifest"):
        save_steps(tmp_path, [2], resumes=True)
    assert waiver.exists() and version_in(newest) == 2


def test_altered_values_in_a_stock_checkpoint_are_found_before_any_weight_changes(tmp_path):
    for step in (1, 2):
        save_stock(tmp_path / f"step-{step:08}", step)
    file, two = tmp_path / "step-00000002/__0_0.distcp", np.float32(2).tobytes()
    file.write_bytes(file.read_bytes().replace(two * 256, two * 255 + bytes(4)))
    with pytest.raises(RuntimeError, match="'model.0.weight' does not match its own checksum"):
        isoshard.load(file.parent, model := model_of(0))
    assert not any(parameter.any() for parameter in model.parameters())
    with pytest.warns(UserWarning, match="was altered"):
        assert latest_in(tmp_path) == {"step": 1}


@pytest.mark.ranks(2, transports=["shm"])
def test_a_tensor_that_any_rank_has_not_filled_is_not_saved(tmp_path):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model.register_buffer("cache", torch.empty(4), persistent=False)
    isoshard.fully_shard(model).to_empty(device="cpu")
    nn.init.ones_(model[1].weight)
    nn.init.ones_(model[1].bias)
    with pytest.raises(RuntimeError, match="'0.weight' still holds what to_empty left"):
        isoshard.save(tmp_path / "one", model)
    model[0].reset_parameters()
    if rank() == 0:
        model[1].reset_running_stats()
    with pytest.raises(RuntimeError, match="'1.running_mean' still holds.*rank 1"):
        isoshard.Checkpoints(tmp_path, signals=()).save(1, model)
    assert not files_in(tmp_path)
    dist.barrier()
    model[1].reset_running_stats()
    isoshard.save(tmp_path / "one", model)


def test_a_tilde_is_the_home_folder_unless_a_run_lies_under_that_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_steps("~/run", [1])
    isoshard.save("~/one", model := model_of(2), extra=2)
    assert latest_in("~/run") == 1 and isoshard.load("~/one", model) == 2
    assert main(["export", "~/one", "~/one.safetensors"]) == 0
    optimizer = isoshard.AdamW(model.parameters())
    with isoshard.Ledger("~/ledger", model):
        model(torch.ones(16)).sum().backward()
        optimizer.step()
    isoshard.dump_gradients(model, "~/dump.safetensors")
    assert main(["diverge", "~/ledger", "~/ledger", "--html=~/page"]) == 0
    assert len(list((tmp_path / "home").iterdir())) == 6 and not (tmp_path / "~").exists()

    isoshard.save("./~/old/step-00000003", model_of(3), extra=3)
    with pytest.raises(RuntimeError, match="~/old exists, and may hold an earlier run"):
        latest_in("~/old")
    assert latest_in(tmp_path / "~/old") == 3


@pytest.mark.ranks(2, transports=["shm"])
def test_an_optimizer_with_a_layout_of_its_own_is_refused_and_resumes_from_extra(tmp_path):
    class Nested(torch.optim.Adam):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, state):
            super().load_state_dict(state["inner"])

    saved = Nested((model := model_of(1)).parameters())
    model(torch.arange(16.0)).square().sum().backward()
    saved.step()
    with pytest.raises(RuntimeError, match=r"Nested has the keys \['inner'\].*extra=optimizer.state_dict"):
        isoshard.save(tmp_path, model, saved)
    isoshard.save(tmp_path, model, extra=saved.state_dict())
    loaded = Nested((other := model_of(0)).parameters())
    loaded.load_state_dict(isoshard.load(tmp_path, other))
    assert torch.equal(whole(loaded.state[other[0].weight]["exp_avg"]), whole(saved.state[model[0].weight]["exp_avg"]))
