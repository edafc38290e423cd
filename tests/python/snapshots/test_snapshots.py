"""Snapshots of a loop that uses `Checkpoints`: which are a job's own, and what it does when they are not whole."""

import contextlib
import functools
import json
import os
import re
import resource
import shutil
import signal
import stat
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import isoshard
from attempts import attempt, files_in
from checks import as_bytes, rank, switch_on, whole
from isoshard.__main__ import main
from isoshard._checkpoints import snapshots
from isoshard._checkpoints.snapshots import keeper
from places import ROOT

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]

STEPS = 8


def train(
    folder, wrap="fully_shard", saves_every=1000, lr=0.01, is_marked=True, ledger=None, drifts=False, full_at=None
):
    switch_on()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(100, 400), nn.Dropout(0.1), nn.Linear(400, 100))
    getattr(isoshard, wrap)(model)
    optimizer, forgotten = torch.optim.AdamW(model.parameters(), lr), 1
    checkpoints = isoshard.Checkpoints(folder, every=saves_every, signals=())
    recording = ledger and isoshard.Ledger(ledger, model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for step in range(checkpoints.load_latest(model, optimizer) or 0, STEPS):
            for k in isoshard.micro_batches(model, 4) if is_marked else [2 * rank(), 2 * rank() + 1]:
                x = torch.randn(2, 100, generator=torch.Generator().manual_seed(4 * step + k))
                (model(x).square().mean() * forgotten).backward()
            optimizer.step()
            optimizer.zero_grad()
            forgotten += drifts
            if step == full_at and rank() == 1:  # A simulation: no file of this rank's may grow large.
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            checkpoints.save(step + 1, model, optimizer, extra=step + 1, background=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        recording and recording.close()
    return as_bytes({name: whole(value) for name, value in model.state_dict().items()})


@pytest.fixture(scope="module")
def expected(cluster, tmp_path_factory):
    return cluster.run(train, 1, folder=tmp_path_factory.mktemp("undisturbed"))[0]


@pytest.fixture
def start(cluster, tmp_path):
    def run(hosts, fails_after=None, every=2, arguments=(), script=train, **options):
        """Every rank must get the same result."""
        options = {"folder": tmp_path / "checkpoints"} | options
        job = {"root": tmp_path / "hosts", "hosts": hosts, "every": every, "arguments": arguments}
        first, *others = cluster.run(
            attempt, len(hosts), script=script, options=options, fails_after=fails_after, **job
        )
        assert len({re.sub(r"hosts/\w", "", repr(each.result)) for each in (first, *others)}) == 1
        return first

    return run


def data_files(folder):
    return sorted(folder.rglob("*.distcp"))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("before", "after", "wrap"),
    [
        ("aabc", "bc", "fully_shard"),
        ("abc", "cdda", "fully_shard"),
        ("abc", "bdcc", "replicate"),
        ("aa", "abb", "fully_shard"),
    ],
)
def test_a_job_goes_on_from_its_newest_snapshot_on_any_hosts(start, expected, tmp_path, before, after, wrap):
    start(before, fails_after=6, wrap=wrap)
    assert {file.parent.name[:13] for file in data_files(tmp_path)} == {"step-00000004"}
    for host in set(before) - set(after):
        shutil.rmtree(tmp_path / "hosts" / host)
    result, updates, said = start(after, wrap=wrap)
    assert (result, updates) == (expected, STEPS - 4)
    lost = r"1 host \(\w\)" if set(before) - set(after) else "no host"
    assert re.search(rf"recovered at step 4 on {len(after)} ranks, from a snapshot. Lost {lost} and 1 step\.", said)
    assert ("Gained 1 host" in said) == bool(set(after) - set(before))
    assert list((tmp_path / "hosts").glob("*/*")) == []


def test_each_host_has_its_own_files_and_one_others_and_only_the_user_can_read_them(start, tmp_path):
    start("abcd", fails_after=3)
    held = [[file.name[2] for file in data_files(tmp_path / "hosts" / host)] for host in "abcd"]
    assert held == [["0", "2"], ["1", "3"], ["0", "2"], ["1", "3"]]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "hosts").glob("*/**/*")} == {0o600, 0o700}


def test_a_recovery_is_followed_by_a_snapshot_so_that_the_next_host_may_be_lost_too(start, expected, tmp_path):
    start("abc", fails_after=5, every=4)
    start("ab", fails_after=2, every=4)
    assert start("b", every=4)[:2] == (expected, STEPS - 5)


def test_a_damaged_file_is_read_from_its_copy(start, expected, tmp_path):
    start("ab", fails_after=5)
    flip_a_bit(data_files(tmp_path / "hosts/a")[0])
    flip_a_bit(data_files(tmp_path / "hosts/b")[1])
    flip_a_bit(next((tmp_path / "hosts/a").rglob(".metadata")))
    assert start("ab")[:2] == (expected, STEPS - 4)


def test_if_too_much_is_lost_the_job_takes_the_scripts_checkpoint(start, expected):
    start("abcd", fails_after=6, saves_every=3)
    result, updates, said = start("ac", saves_every=3)
    assert (result, updates) == (expected, STEPS - 3)
    assert "recovered at step 3 on 2 ranks, from the script's checkpoint. Lost 2 hosts (b, d) and 2 steps." in said


def test_without_a_checkpoint_it_stops_and_goes_on_when_a_host_is_back(start, expected):
    start("abcd", fails_after=6)
    result, updates, _ = start("ac")
    assert "had reached step 5, but no snapshot is whole" in result and updates == 0
    assert start("acd")[:2] == (expected, STEPS - 4)


def with_an_agent(folder):
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(folder.with_name("agent") / "attempt_0/0/error.json")
    return train(folder)


def test_a_job_whose_folders_are_all_gone_does_not_start_from_step_0(start, tmp_path):
    start("ab", fails_after=6, script=with_an_agent)
    shutil.rmtree(tmp_path / "hosts")
    assert "no snapshot is whole" in start("a", script=with_an_agent).result


def test_a_fault_before_the_first_snapshot_starts_the_job_again_and_says_so(start, expected):
    assert "recovered" not in start("ab", fails_after=3, every=4).said
    result, updates, said = start("ab", every=4)
    assert (result, updates) == (expected, STEPS) and "step 0 on 2 ranks, from the start" in said


def test_a_checkpoint_that_is_newer_than_the_snapshot_is_taken_and_the_run_keeps_its_steps(start, expected, tmp_path):
    start("ab", fails_after=4, saves_every=1)
    assert start("a", fails_after=2, saves_every=1).updates == 2
    assert start("a", saves_every=1)[:2] == (expected, STEPS - 4)
    assert sorted(path.name[-1] for path in (tmp_path / "checkpoints").iterdir()) == ["6", "7", "8"]


def test_another_job_neither_takes_a_snapshot_nor_removes_it(start, expected, tmp_path):
    start("ab", fails_after=5, arguments=["--one"])
    before = files_in(tmp_path / "hosts")
    assert start("ab", arguments=["--other"])[:2] == (expected, STEPS)
    assert files_in(tmp_path / "hosts") == before


def test_a_job_is_known_by_its_script_its_folder_and_an_id_that_the_user_gave(tmp_path, monkeypatch):
    def name(**environment):
        with monkeypatch.context() as patching:
            for key, value in environment.items():
                patching.setenv(f"TORCHELASTIC_{key}", value)
            return snapshots.Job("folder", None, script, [], None)._folder.name

    (script := tmp_path / "train.py").write_text("one")
    names = [name(), name(RUN_ID="one"), name(RUN_ID="other")]
    assert name(RUN_ID="1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed") == names[0]  # As --standalone draws it.
    script.write_text("other")
    names.append(name())
    monkeypatch.chdir(tmp_path)
    assert len({*names, name()}) == 5


def test_settings_that_have_changed_behind_the_same_command_are_refused(start, expected, tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("size: 1")
    again = functools.partial(start, "ab", arguments=[f"--config={settings}"])
    again(fails_after=5)
    assert "the lr of optimizer 0 on 2 ranks has changed from 0.01 to 0.02" in again(lr=0.02).result
    settings.write_text("size: 2")
    assert "settings.yaml has changed" in again().result
    settings.write_text("size: 1")
    assert again()[:2] == (expected, STEPS - 4)


def test_a_folder_that_others_can_reach_is_refused(start, tmp_path):
    start("ab", fails_after=3)
    next((tmp_path / "hosts/b").iterdir()).chmod(0o777)
    assert "is not a folder that only this user can reach" in start("ab").result


def test_a_full_folder_is_an_error_on_every_rank_and_the_last_snapshot_stays(start, expected, tmp_path):
    error = start("ab", full_at=3, every=1).result
    assert "File too large" in error and "make room there" in error
    kept = {file.parent.name[:13] for file in data_files(tmp_path)}
    assert kept in ({"step-00000002"}, {"step-00000003"})  # The third may have been under way.
    assert start("b")[:2] == (expected, STEPS - int(kept.pop()[-1]))


def test_a_loop_whose_steps_follow_the_ranks_does_not_become_another_run(start):
    start("ab", fails_after=5, is_marked=False)
    result, updates, _ = start("a", is_marked=False)
    assert "had 4 micro-batches on 2 ranks, and have 2 on the 1" in result and updates == 0


@pytest.mark.parametrize("drifts", [False, True])
def test_a_ledger_checks_the_repeated_steps(start, tmp_path, drifts):
    again = functools.partial(start, every=3, ledger=tmp_path / "ledger", drifts=drifts)
    again("ab", fails_after=6)
    before = (tmp_path / "ledger").read_bytes()
    result, _, said = again("b")
    assert ("the repeated steps have the bits in" in said) != drifts
    assert not drifts or ("the recovered run (B) has left" in result and (tmp_path / "ledger").read_bytes() == before)


def swallowing_a_loss(folder):
    with contextlib.suppress(RuntimeError), snapshots.begin(str(folder)):
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()


def test_a_script_that_catches_the_loss_of_a_rank_still_fails_so_that_it_is_restarted(cluster, tmp_path):
    job = {"script": swallowing_a_loss, "options": {"folder": tmp_path}, "root": tmp_path, "hosts": "ab"}
    assert "a rank was lost, and the job must restart" in cluster.run(attempt, 2, may_die=True, **job)[0].result
    cluster.stop()  # Or the next test would have one rank with the switch on, and one without.


def without_checkpoints(folder):
    switch_on()
    model = isoshard.replicate(nn.Linear(2, 2))
    model(torch.full((2,), float(rank()))).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_a_script_that_cannot_be_resumed_is_refused_before_its_first_update(start, tmp_path):
    result, updates, _ = start("ab", script=without_checkpoints)
    assert "call load_latest before the loop" in result and updates == 0 and files_in(tmp_path) == []


def in_two_parts(folder, skips_first=False):
    return [train(folder / name) for name in ("first", "second")[skips_first:]]


def test_each_of_a_scripts_trainings_has_its_own_snapshots(start, expected):
    start("ab", fails_after=STEPS + 5, script=in_two_parts)
    assert "the output folder has changed" in start("b", script=in_two_parts, skips_first=True).result
    assert start("b", script=in_two_parts)[:2] == ([expected] * 2, STEPS - 4)


def by_default(folder):
    """Gives the steps at which a snapshot was taken, with a clock on which each costs half a step."""
    switch_on()
    model, now, taken = isoshard.replicate(nn.Linear(2, 2)), [0.0], []
    own = snapshots.begin(str(folder))

    def describe():
        taken.append(step)
        now[0] += 500.0
        return {}, None

    with patch.object(
        keeper, "time", type("time", (), {"monotonic": lambda: now[0], "time": float, "thread_time": float})
    ):
        own.start_at(None)
        for step in range(1, 200):
            now[0] += 1000.0
            own.after_step(step, [model], [], describe)
            own.settle()
    return taken


def test_by_default_snapshots_take_one_percent_of_the_time(start):
    assert start("ab", every=None, script=by_default).result == [1, 51, 101, 151]


def recovered_weights(folder):
    switch_on()
    model = isoshard.fully_shard(nn.Linear(3, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    checkpoints = isoshard.Checkpoints("memory://run", every=1000, signals=())  # The fixture names this folder.
    if (extra := checkpoints.load_latest(model, optimizer)) is not None:
        return extra, checkpoints.step, whole(model.weight).tolist()
    model.weight.data.fill_(0.5)
    checkpoints.save(2, model, optimizer, extra={"said": "hello"})
    raise RuntimeError("isoshard: this attempt has only made a snapshot")


def test_a_snapshot_of_version_1_is_read_and_a_later_one_is_refused(start, tmp_path):
    again = functools.partial(start, script=recovered_weights)
    again("a")
    (training,) = (tmp_path / "hosts").glob("a/*/training-0")
    shutil.rmtree(training)
    shutil.copytree(ROOT / "tests/python/data/snapshot-v1", training)
    progress = json.loads((training / "progress.json").read_text())
    (training / "progress.json").write_text(json.dumps(progress | {"version": 2}))
    assert "has version 2. Upgrade isoshard" in again("abb").result
    (training / "progress.json").write_text(json.dumps(progress))
    assert again("abb").result == ({"said": "hello"}, 2, [[0.5] * 3] * 4)


def test_the_snapshot_of_one_host_is_a_checkpoint():
    (path,) = (ROOT / "tests/python/data/snapshot-v1").glob("step-*")
    assert isoshard.load(path, model := nn.Linear(3, 4)) == {"said": "hello"} and model.weight.eq(0.5).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--snapshots", "memory://a"], "is the URL"),
        (["--snapshots", __file__], "is a file"),
        (["--snapshot-every=2"], "needs"),
    ],
)
def test_bad_options_are_refused(options, cause, capsys):
    try:
        status = main(["run", *options, __file__])
    except SystemExit as exit:
        status = exit.code
    assert status == 2 and cause in capsys.readouterr().err
