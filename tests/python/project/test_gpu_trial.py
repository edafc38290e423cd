"""The trial's driver, on mock stages. `make gpu-trial DEVICE=simulated` rehearses the real ones."""

import os
import re
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from cluster import Cluster
from places import ROOT

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    trial = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/gpu_trial.py"))

# Its ranks have sessions of their own, as torchrun's do.
HANGING_TESTS = """
import os, subprocess, sys
def test_fails(): assert 1 + 1 == 3, 'an earlier failure'
def test_that_hangs():
    code = 'import time\\ndef wait_for_peer(): time.sleep(99)\\nwait_for_peer()'
    command = [sys.executable, '-c', code]
    start = lambda rank: subprocess.Popen(command, env=os.environ | {'RANK': rank}, start_new_session=True)
    [rank.wait() for rank in [start('0'), start('1')]]
"""


def test_it_goes_on_past_a_failure_and_a_hang_and_prints_where_each_rank_was(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_hang.py").write_text(HANGING_TESTS)
    fails, works = trial.Stage("fails", 60, ["-c", "exit('why')"]), trial.Stage("works", 60, ["-c", "print('figure')"])
    hangs = trial.Stage("hangs", 6, ["-m", "pytest", "-v", "-s", str(tmp_path / "test_hang.py")])
    assert not trial.run_all([[fails, hangs], [works]], time.time() + 200, tmp_path / "report", "heading")
    for text in (capsys.readouterr().out, (tmp_path / "report").read_text()):
        for expected in ("| fails | FAILED", "why", "| hangs | stopped at", "| works | passed", "figure"):
            assert expected in text
        assert "test_that_hangs" in text and "an earlier failure" in text
        stacks = re.findall(r"The stack of process (\d+) RANK=(\d)\n(?:.*\n){1,4}.* in wait_for_peer", text)
        assert sorted(rank for _, rank in stacks) == ["0", "1"]
    for pid, _ in stacks:
        rank = Path("/proc", pid, "cmdline")
        assert not rank.exists() or not rank.read_bytes()


def test_a_stage_that_there_was_no_time_for_is_no_pass(tmp_path):
    groups = [[trial.Stage("late", 60, ["-c", ""])]]
    assert trial.run_all(groups, time.time() + 200, tmp_path / "report", "heading")
    assert not trial.run_all(groups, time.time(), tmp_path / "report", "heading")
    assert "| late | not run" in (tmp_path / "report").read_text()


def test_the_stages_limits_leave_time_for_the_build():
    assert sum(max(stage.most_seconds for stage in group) for group in trial.stages_on("cuda")) <= 530 - 90


def wait_for_a_rank_that_is_elsewhere(log):
    os.dup2(os.open(f"{log}{dist.get_rank()}", os.O_WRONLY | os.O_CREAT), 2)
    dist.barrier() if dist.get_rank() == 0 else time.sleep(99)


def test_a_test_that_hangs_shows_the_stack_of_every_rank(tmp_path):
    (cluster := Cluster()).run(dist.barrier, 2)
    with pytest.raises(AssertionError, match=r"ranks \[0, 1\] hang"):
        cluster.run(wait_for_a_rank_that_is_elsewhere, 2, timeout=3, log=tmp_path / "rank")
    first, second = ((tmp_path / f"rank{rank}").read_text() for rank in range(2))
    assert "in barrier" in first and "in barrier" not in second and "in wait_for_a_rank_that_is_elsewhere" in second
