"""`isoshard run`."""

import contextlib
import json
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._checkpoints import snapshots
from ..._switch.replacing import replace_fsdp2
from ..._switch.reproducible import reproducible
from ..._wrap.runtime import listeners
from ..check import probe
from . import restarts


def run_script(script: Path | str, arguments: Sequence[str], switch: dict[str, Any] | None) -> None:
    """As `python script arguments` would, after `reproducible(**switch)` or `replace_fsdp2`. A string is a module."""
    with _passed_on_to_children(switch) as nothing_wrapped:
        turn_on()
        sys.argv = [str(script), *arguments]
        sys.path.insert(0, str(script.resolve().parent if isinstance(script, Path) else Path.cwd()))
        try:
            if isinstance(script, Path):
                runpy.run_path(str(script), run_name="__main__")
            else:
                runpy.run_module(script, run_name="__main__", alter_sys=True)
        except SystemExit as exit:
            if not exit.code and nothing_wrapped.exists() and not {"-h", "--help"} & set(arguments):
                _say_that_nothing_was_wrapped(script)
            raise
        if nothing_wrapped.exists():
            _say_that_nothing_was_wrapped(script)


@contextlib.contextmanager
def _passed_on_to_children(switch: dict[str, Any] | None) -> Iterator[Path]:
    """Gives a file, which the first process to wrap a module removes. startup/sitecustomize.py has the other half."""
    descriptor, sign = tempfile.mkstemp(prefix="isoshard-nothing-wrapped-", dir=probe.folder())
    os.close(descriptor)
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["ISOSHARD_RUN_PYTHON"] = sys.prefix + sys.version
    os.environ["ISOSHARD_RUN"] = json.dumps([switch, sign, snapshots.current_job() is not None])
    try:
        yield Path(sign)
    finally:
        Path(sign).unlink(missing_ok=True)


def turn_on() -> None:
    """In the script's process, and in each child of the same Python that imports torch."""
    switch, sign, has_snapshots = json.loads(os.environ["ISOSHARD_RUN"])
    restarts.give_each_attempt_its_own_keys()
    if has_snapshots and snapshots.current_job() is None:
        snapshots.refuse_in_this_process()
    replace_fsdp2() if switch is None else reproducible(**switch)
    if "PoolWorker" in multiprocessing.current_process().name:  # From one seed, all would make the same samples.
        for seed_afresh in (random.seed, np.random.seed, torch.seed):
            seed_afresh()
    listeners.after_wrapping.append(lambda _: Path(sign).unlink(missing_ok=True))
    probe.start_if_asked()


def _say_that_nothing_was_wrapped(script: Path | str) -> None:
    # Not a warning, which a script may have filtered out.
    print(
        f"isoshard: {Path(script).name} ended with nothing wrapped, so it did not run on isoshard. Have it use DDP "
        "or fully_shard, on one rank too. If it starts its own ranks, let them inherit its environment.",
        file=sys.stderr,
    )
