"""`isoshard check`, on one small script with one habit changed at a time."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from _isoshard_command.arguments import parse
from places import SUPPORT
from scripts import having_imported, output_of

SCRIPT = """
import os, subprocess, sys, time, torch, isoshard, torch.distributed as dist
from torch import nn
os.chdir(os.path.dirname(__file__))
{start}
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inner = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 4))
inner.register_buffer("seen", torch.zeros(()))
model = {wrap}(inner)
optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in inner[::2]]
data = torch.randn(9, 4, 5, 4, generator=torch.Generator().manual_seed(1))
for step in range({steps}):
    try:
        for rows in (mine := {mine}):
            {before}
            loss = (model(rows) - rows).square().mean() / len(mine)
            {inside}
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        {after}
    except {caught}:
        pass
"""
USUAL = {
    "start": "dist.init_process_group('gloo')",
    "wrap": "nn.parallel.DistributedDataParallel",
    "steps": 9,
    "mine": "data[step, rank::ranks]",
    "caught": "()",
    **dict.fromkeys(["before", "inside", "after"], "pass"),
}
CHILD = "print(subprocess.Popen(['sleep', '100']).pid, os.getpid(), file=open('processes', 'a'), flush=True)"
COMMAND = [sys.executable, "-m", "isoshard", "check"]


@pytest.fixture
def write(tmp_path):
    def write(**changes):
        (tmp_path / "train.py").write_text(SCRIPT.format(**USUAL | changes))
        return tmp_path / "train.py"

    return write


def check(*arguments, output_of=output_of):
    *lines, status = output_of(SUPPORT / "forked_check.py", *arguments).splitlines()
    return int(status), json.loads(lines[0]) if "--json" in arguments else " ".join(" ".join(lines).split())


def assert_all_end(listed):
    def is_running(process):
        status = Path(f"/proc/{process}/status")
        return status.exists() and "zombie" not in status.read_text()

    deadline = time.monotonic() + 10
    while any(map(is_running, listed.read_text().split())):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_runs_that_agree_end_after_the_last_step_and_leave_no_save_and_no_process(write, tmp_path):
    saves = "isoshard.save('saved', model); isoshard.Checkpoints('series').save(step, model)"
    after = f"{saves}; print('noise'); open(f'own-{{step}}', 'w'); {CHILD}"
    start = "os.environ['MASTER_PORT'] = '1'; dist.init_process_group('gloo')"
    script = write(start=start, after=after, caught="BaseException")
    done = subprocess.run([*COMMAND, "--steps=3", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "1 and 2 ranks agree, bit for bit, in 3 steps" in done.stdout and "own writes still happen" in done.stdout
    assert "noise" not in done.stdout and "--allow" not in done.stdout
    assert sorted(file.name for file in tmp_path.iterdir()) == ["own-0", "own-1", "processes", "train.py"]
    assert_all_end(tmp_path / "processes")


def test_a_short_sharded_script_with_its_own_ledger_is_compared_in_all_its_steps(write, tmp_path):
    script = write(wrap="isoshard.fully_shard", steps=2, after="isoshard.Ledger('own', model)")
    status, report = check("--json", "--ranks=4,1,2", "--seed=3", "--fan-in=2", script)
    assert (status, report["ok"], report["ranks"], report["steps_compared"]) == (0, True, [4, 1, 2], 2)
    assert not (tmp_path / "own").exists()


GENERATES = "with torch.no_grad(): rows = rows + torch.multinomial(model(rows).softmax(1), 1, generator=own)"
OWN_GENERATOR = "dist.init_process_group('gloo'); own = torch.Generator().manual_seed(dist.get_rank())"
PARTINGS = {
    "data": (0, {"start": OWN_GENERATOR, "before": "rows = torch.randn(5, 4, generator=own)"}),
    "generation": (0, {"start": OWN_GENERATOR, "before": GENERATES}),
    "learning_rate": (2, {"after": "optimizer.param_groups[0]['lr'] /= ranks if step == 1 else 1"}),
    "gather": (0, {"inside": "dist.all_reduce(total := rows.square().sum()); loss = loss / total"}),
    "loss": (4, {"inside": "loss = loss * (ranks if step == 4 else 1)"}),
    "buffers": (1, {"after": "inner.seen += ranks"}),
    "steps": (2, {"steps": "4 // ranks"}),
    "starting_weights": (0, {"wrap": "(lambda m: (m[0].bias.data.fill_(ranks), isoshard.replicate(m))[1])"}),
}


@pytest.mark.parametrize("cause", PARTINGS)
@pytest.mark.sampled(2)
def test_runs_that_part_are_told_where_and_why(write, cause):
    step, changes = PARTINGS[cause]
    status, report = check("--json", write(**changes))
    assert (status, report["ok"], report["cause"], report["step"], report["allow"]) == (1, False, cause, step, [])


def test_the_last_checked_step_includes_its_last_optimizer(write):
    status, text = check("--steps=2", write(after="optimizer.param_groups[0]['lr'] /= ranks"))
    assert status == 1 and "in step 1, at the stage 'update', in '2.weight'" in text and "learning rate" in text


def test_a_harmless_habit_gets_the_option_that_lets_it_run(write):
    script = write(inside="dist.all_reduce(loss.detach().clone())")
    with pytest.raises(AssertionError, match="--allow"):
        output_of("isoshard", "run", "--reproducible", script, ranks=2)
    status, text = check(script)
    options = text.partition("Train with: isoshard run")[2].partition(" The saves")[0].split()
    assert status == 0 and options.count("--allow") == 1
    output_of("isoshard", "run", *options, script, ranks=2)


def test_a_refused_run_is_a_finding_with_the_switchs_own_words(write):
    status, report = check("--json", write(after="ranks > 1 and model.register_comm_hook(None, print)"))
    assert (status, report["cause"], report["ranks"]) == (1, "refused", [2])
    assert "Remove register_comm_hook" in report["explanation"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mine": "data[step, rank::ranks][:2]"}, "undivided. In a loop without it, set the accumulation to M over"),
        ({"after": "assert rank == 0, 'a typo'"}, "on 2 ranks failed: AssertionError: a typo"),
        ({"after": "rank and os._exit(7); ranks > 1 and time.sleep(100)"}, "status 7"),
        ({"steps": 0}, "before an optimizer had stepped"),
        ({"start": "dist.init_process_group('gloo', rank=0, world_size=1)"}, "world size is 1, not 2"),
        ({"start": "os.fork() and sys.exit(os.wait() and 0); dist.init_process_group('gloo')"}, "its own ranks"),
    ],
)
@pytest.mark.sampled(2)
def test_runs_that_cannot_be_compared_are_bad_input(write, changes, message):
    status, report = check("--json", write(**changes))
    assert status == 2 and message in report["error"]


@pytest.mark.parametrize(
    "words", ["check --ranks 2", "check --ranks 0,1", "check --steps 0", "check --allow all", "run --allow draws"]
)
def test_options_that_cannot_be_right_are_bad_input(write, words):
    with pytest.raises(SystemExit, match="2"):
        parse([*words.split(), str(write())])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_check_that_is_killed_leaves_no_process(write, tmp_path, number):
    script, listed = write(after=f"{CHILD}; time.sleep(100)"), tmp_path / "processes"
    # A shell's background job passes on that it ignores SIGINT.
    options = {
        "env": os.environ | {"TMPDIR": str(tmp_path)},
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen([*COMMAND, script], **options) as process:
        while process.poll() is None and not (listed.exists() and listed.read_text()):
            time.sleep(0.1)
        process.send_signal(number)
    assert_all_end(listed)
    assert number == signal.SIGKILL or not [*tmp_path.glob("isoshard-*")]


@pytest.mark.slow
def test_trainers_are_checked_without_their_saves(tmp_path):
    with having_imported("transformers.trainer", "transformers.models.llama.modeling_llama", "lightning") as run:
        for name in ("with_trainer", "with_lightning", "with_accelerate"):
            status, text = check("--steps=4", SUPPORT / f"unchanged/{name}.py", tmp_path, "--ddp", output_of=run)
            assert status == 0 and "in 4 steps" in text, name
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []


def test_under_a_trainer_every_run_gets_the_micro_batches_of_the_largest(tmp_path):
    script = tmp_path / "train.py"
    script.write_text((SUPPORT / "unchanged/with_trainer.py").read_text().replace("=ACCUMULATION", "=1"))
    (tmp_path / "common.py").symlink_to(SUPPORT / "unchanged/common.py")
    status, text = check("--steps=2", script, tmp_path / "out", "--ddp")
    assert status == 0 and "Train with: isoshard run --reproducible --micro-batches 2 The saves" in text


LATE_SCHEDULE = """
import os, torch, isoshard
torch.distributed.init_process_group("gloo")
model = isoshard.replicate(torch.nn.Linear(2, 2))
optimizer, length = torch.optim.SGD(model.parameters()), {length}
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 20 if step < 20 else 1 - step / length)
for step in range(9):
    for k in isoshard.micro_batches(model, 2):
        model(torch.full((2,), k + 1.0)).sum().backward()
    optimizer.step(), schedule.step(), optimizer.zero_grad()
"""


@pytest.mark.parametrize(("length", "expected"), [("100", 0), ("100 // int(os.environ['WORLD_SIZE'])", 1)])
def test_a_schedule_that_follows_the_ranks_only_after_its_warm_up_is_found(tmp_path, length, expected):
    (tmp_path / "train.py").write_text(LATE_SCHEDULE.format(length=length))
    status, text = check("--steps=3", tmp_path / "train.py")
    assert status == expected and ("schedules part within" in text) == bool(expected)
