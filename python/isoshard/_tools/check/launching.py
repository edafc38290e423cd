"""Runs a script's first steps on this machine, on some number of ranks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import probe

_LEFT_OUT = ("ISOSHARD_REPLAY", "ISOSHARD_RECHECK")


@dataclass
class Run:
    ranks: int
    ledger: Path
    steps: list[dict[str, Any]]  # Rank 0's notes on each.
    lifted: dict[str, str]  # The errors of the third case that any rank met, by their names for `--allow`.
    refusal: str | None


def launch(command: list[str], ranks: int, steps: int, folder: Path) -> Run:
    """`command` is what follows `isoshard`. A script that fails by itself is an error."""
    folder.mkdir()
    ledger, failure = folder / "ledger", folder / "failure"
    shared = {name: value for name, value in os.environ.items() if name not in _LEFT_OUT}
    shared["ISOSHARD_LEDGER"] = str(ledger)
    # As under torchrun. Nothing listens at that port, since the ranks meet in a file.
    shared |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    shared |= {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "check",
    }
    with contextlib.ExitStack() as ending:
        processes = []
        for rank in range(ranks):
            own = {probe.VARIABLE: json.dumps([str(folder), steps, os.getpid(), rank, ranks])}
            process = subprocess.Popen(
                [sys.executable, "-m", "isoshard", *command],
                env=shared | own | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
                stdin=subprocess.DEVNULL,
                stdout=2,  # The report has the standard output to itself.
                start_new_session=True,
            )
            ending.callback(_end_with_its_children, process)
            processes.append(process)
        while None in (statuses := [each.poll() for each in processes]) and not any(statuses) and not failure.exists():
            time.sleep(0.05)

    message, is_refusal = json.loads(failure.read_text()) if failure.exists() else (None, False)
    if not is_refusal and (message or any(statuses)):
        reason = message or f"a rank ended with status {next(filter(None, statuses))}. Its output is above."
        raise RuntimeError(f"the run on {counted(ranks, 'rank')} failed: {reason}")
    notes = [] if is_refusal else [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]
    if not notes and not is_refusal:
        raise RuntimeError(
            f"the run on {counted(ranks, 'rank')} ended before an optimizer had stepped on a wrapped model. Wrap the "
            "model with DDP, fully_shard or replicate, on one rank too."
        )
    if notes and not ledger.exists():
        raise RuntimeError(
            "the script's optimizers step inside the backward, which a ledger cannot follow. Step after it."
        )
    lifted = {name: cause for own in notes for name, cause in own["lifted"].items()}
    return Run(ranks, ledger, notes[0]["steps"] if notes else [], lifted, message)


def _end_with_its_children(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
