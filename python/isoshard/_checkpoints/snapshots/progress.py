"""How far a job has come. After a restart it tells what was lost, and whether starting from step 0 would lose work."""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .finding import VERSION, require_known
from .hosts import write_privately


@dataclass
class Progress:
    step: int = 0
    time: float = 0
    seconds_per_step: float = 0
    hosts: dict[str, str] = field(default_factory=dict)  # Their names, by the tokens in their folders.
    has_snapshot: bool = False  # Whether one has ever been whole.
    checkpoint: str | None = None  # The newest that the script's trainer has saved.
    has_ended: bool = False
    step_size: dict[str, int] | None = None  # As the switch saves it. A restart on other ranks must keep it.

    def saved(self) -> dict[str, Any]:
        return asdict(self)

    def write(self, file: Path) -> None:
        with contextlib.suppress(OSError):  # The next snapshot reports a full folder.
            write_privately(file, json.dumps({"version": VERSION, "progress": vars(self)}).encode())


def read(file: Path) -> Progress | None:
    try:
        return Progress(**require_known(json.loads(file.read_bytes()), file)["progress"])
    except (OSError, KeyError, TypeError, ValueError):
        return None


def agents_folder() -> Path | None:
    """It lasts as long as torchrun does on this host, so it remembers a job whose snapshots have all been removed."""
    file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return file.parents[2] if file.match("*/attempt_*/*/error.json") else None


def account_of(before: Progress, step: int, source: str, hosts: dict[str, str], ranks: int) -> str:
    """The line that reports a recovery."""

    def listed(names: list[str]) -> str:
        return f"{_counted(len(names), 'host')} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"

    lost = [name for token, name in before.hosts.items() if token not in hosts]
    joined = [name for token, name in hosts.items() if before.hosts and token not in before.hosts]
    steps = max(0, before.step - step)
    losses = f"Lost {listed(lost) if lost else 'no host'} and {_counted(steps, 'step')}."
    gains = f" Gained {listed(joined)}." if joined else ""
    seconds = max(0, time.time() - before.time) + steps * before.seconds_per_step
    cost = f" The restart and the lost steps cost {seconds:.0f} s." if before.time else ""
    return f"isoshard: recovered at step {step} on {_counted(ranks, 'rank')}, {source}. {losses}{gains}{cost}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
