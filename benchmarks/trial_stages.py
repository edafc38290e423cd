"""Runs a stage of the GPU trial, and gets from one that hangs the stack of each of its processes."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

ROOT = Path(__file__).parents[1]
SECONDS_TO_STOP = 8
# Their stacks say nothing.
HELPERS = ("resource_tracker", "compile_worker")


@dataclass(frozen=True)
class Stage:
    title: str
    most_seconds: float
    arguments: list[str]  # For Python.


@dataclass(frozen=True)
class Outcome:
    title: str
    verdict: str
    seconds: float
    output: str


def run(stage: Stage, deadline: float) -> Outcome:
    limit = min(stage.most_seconds, deadline - time.time() - SECONDS_TO_STOP)
    if limit < 1:
        return Outcome(stage.title, "not run: no time was left", 0, "")
    start = time.monotonic()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A process prints its stack by aborting.
    # A file, not a pipe, which a rank that outlived its stage would hold open.
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        command, environment = [sys.executable, "-u", *stage.arguments], os.environ | {"PYTHONFAULTHANDLER": "1"}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            verdict = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "stopped at its time limit"
            _stop(process, log)
        log.seek(0)
        lines = [line for line in log.read().splitlines() if not line.startswith("Extension modules: ")]
    return Outcome(stage.title, verdict, time.monotonic() - start, "\n".join(lines).strip())


def _stop(process: subprocess.Popen[bytes], log: IO[str]) -> None:
    """All are paused first, or the end of one rank would move the others on."""
    family = _pause(process.pid)
    for pid in reversed(family[1:]):
        if any(name in _read(pid, "cmdline") for name in HELPERS):
            _send(pid, signal.SIGKILL)
            continue
        rank = [line for line in _read(pid, "environ").split("\0") if line.startswith(("RANK=", "WORLD_SIZE="))]
        print(f"\nThe stack of process {pid}", *rank, file=log, flush=True)
        _send(pid, signal.SIGABRT, signal.SIGCONT)
        time.sleep(0.15)
        _send(pid, signal.SIGKILL)
    # On the first of these, pytest prints the failures so far.
    for number in (signal.SIGINT, signal.SIGABRT, signal.SIGKILL):
        _send(process.pid, number, signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
            return


def _pause(pid: int) -> list[int]:
    """The process and all below it. Torchrun's ranks are not in its process group."""
    _send(pid, signal.SIGSTOP)
    others = [int(entry.name) for entry in Path("/proc").glob("[0-9]*")]
    children = [other for other in others if f"\nPPid:\t{pid}\n" in _read(other, "status")]
    return [pid, *(each for child in children for each in _pause(child))]


def _read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def _send(pid: int, *numbers: int) -> None:
    for number in numbers:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
