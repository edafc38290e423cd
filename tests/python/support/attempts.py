"""One attempt of a job under --snapshots, on a test's own ranks. The fault is simulated: every rank raises."""

import contextlib
import io
import os
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook

from checks import rank
from isoshard._checkpoints import snapshots
from isoshard._torch.internals import frames


class Fault(Exception):
    pass


class Attempt(NamedTuple):
    result: Any  # The script's, or the error's text, or `None` after the fault.
    updates: int
    said: str


def attempt(script, options, root, hosts, fails_after=None, every=1, arguments=()):
    """`hosts` has a letter for each rank, which names its host and that one's folder. `fails_after` counts updates."""
    os.environ["ISOSHARD_HOST"] = host = hosts[rank()]
    updates, result = [], None

    def count(optimizer, *_):
        # Trainers wrap the optimizer. And torch makes its state by a step, as it saves or loads it.
        if not hasattr(optimizer, "optimizer") and all(f.f_code.co_name != "_init_optim_state" for f in frames()):
            updates.append(optimizer)
        if len(updates) == fails_after:
            raise Fault

    job = snapshots.Job(str(root / host), every, "script", list(arguments), None)
    with register_optimizer_step_post_hook(count), contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            with snapshots.keeping(job):
                result = script(**options)
        except (Fault, RuntimeError) as error:
            if not isinstance(error, Fault) and not str(error).startswith("isoshard: "):
                raise
            result = None if isinstance(error, Fault) else str(error)
            if job._channel is not None and not job._channel._has_finished:  # This process goes on to other tests.
                with contextlib.suppress(RuntimeError):
                    job._channel.finish()
    return Attempt(result, len(updates), said.getvalue())


def files_in(root):
    return sorted(path for path in root.rglob("*") if path.is_file())
