"""Holds back Python's shutdown until torch's own threads have let go of their tensors.

Gloo reports a collective as done before its thread drops the tensors, which takes the GIL. If Python has begun to shut
down by then, it ends that thread inside a C++ destructor, and the process aborts. Destroying the process group does not
help, since a mesh or a DTensor keeps it and its threads alive. Torch has no call that waits for them, so we ask the
kernel whether they are asleep.
"""

import contextlib
import sys
import threading
import time
from pathlib import Path

import torch

_WORKERS = ("pt_gloo_runloop", "pt_autograd_")
_NAMES_WORKERS = torch.__version__ >= "2.11"  # Before that, gloo's threads have no names.
_LONGEST_WAIT = 10  # Seconds. A script that has failed may leave a collective running.


class WaitsForWorkersWhenFreed:
    def __del__(self) -> None:
        deadline, seen = time.monotonic() + _LONGEST_WAIT, _workers()
        while seen and time.monotonic() < deadline:
            # A thread that waits for the GIL sleeps too, but wakes once in each interval.
            time.sleep(2 * sys.getswitchinterval())
            before, seen = seen, _workers()
            if seen == before and all(state.startswith("S") for state, _ in seen.values()):
                return


def _workers() -> dict[Path, tuple[str, str | None]]:
    """Each thread's state, and how often it has gone to sleep."""
    found = {}
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has ended.
            lines = (thread / "status").read_text(errors="replace").splitlines()
            facts = dict(line.partition(":\t")[::2] for line in lines)
            if facts["Name"].startswith(_WORKERS) if _NAMES_WORKERS else _may_be_worker(thread):
                found[thread] = facts["State"], facts.get("voluntary_ctxt_switches")
    return found


def _may_be_worker(thread: Path) -> bool:
    """Python's own threads are not, nor is one that polls sockets, which never stays asleep."""
    # After a fork, this thread's `native_id` may still be its parent's.
    pythons = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}
    return int(thread.name) not in pythons and "poll" not in (thread / "wchan").read_text()
