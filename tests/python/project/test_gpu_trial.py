"""The trial's driver, on stand-in stages. `make gpu-trial DEVICE=simulated` rehearses the real ones."""

import runpy
import time
from pathlib import Path
from types import SimpleNamespace

from places import ROOT

trial = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/gpu_trial.py"))


def test_it_goes_on_past_a_failure_and_a_hang_and_leaves_no_process(tmp_path):
    hang = "import subprocess; child = subprocess.Popen(['sleep', '99']); print('child', child.pid); child.wait()"
    scripts = {"fails": ("exit('the reason')", 60), "hangs": (hang, 2), "works": ("print('a figure')", 60)}
    stages = [trial.Stage(title, seconds, ["-c", code]) for title, (code, seconds) in scripts.items()]
    assert not trial.run_all(stages, time.time() + 200, tmp_path / "report", "heading")
    report = (tmp_path / "report").read_text()
    for expected in ("| fails | FAILED", "the reason", "| hangs | stopped at", "| works | passed", "a figure"):
        assert expected in report
    child = Path("/proc", report.split("child ")[1].split()[0], "cmdline")
    assert not child.exists() or not child.read_bytes()


def test_a_stage_that_there_was_no_time_for_is_no_pass(tmp_path):
    stages = [trial.Stage("late", 60, ["-c", ""])]
    assert trial.run_all(stages, time.time() + 200, tmp_path / "report", "heading")
    assert not trial.run_all(stages, time.time(), tmp_path / "report", "heading")
    assert "| late | not run" in (tmp_path / "report").read_text()
