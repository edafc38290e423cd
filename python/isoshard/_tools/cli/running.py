"""`isoshard run`."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from ..._switch import trainers
from ..._switch.replacing import replace_fsdp2
from ..._switch.reproducible import reproducible
from ..._wrap.runtime.reduction_tree import FanIn
from ..._wrap.runtime.unit import Unit


def run_script(script: Path | str, arguments: Sequence[str], is_reproducible: bool, seed: int, fan_in: FanIn) -> None:
    """As `python script arguments` would, after `replace_fsdp2` or `reproducible`. A string names a module."""
    options = ["--reproducible", f"--seed={seed}", f"--fan-in={','.join(map(str, fan_in))}"] if is_reproducible else []
    trainers.start_other_ranks_with(["-m", "isoshard", "run", *options])
    reproducible(seed, fan_in=fan_in) if is_reproducible else replace_fsdp2()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent if isinstance(script, Path) else Path.cwd()))
    made_before = Unit.count_made
    try:
        if isinstance(script, Path):
            runpy.run_path(str(script), run_name="__main__")
        else:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        if not exit.code and Unit.count_made == made_before and not {"-h", "--help"} & set(arguments):
            _say_that_nothing_was_wrapped(script)
        raise
    if Unit.count_made == made_before:
        _say_that_nothing_was_wrapped(script)


def _say_that_nothing_was_wrapped(script: Path | str) -> None:
    # Not a warning, which a script may have filtered out.
    print(
        f"isoshard: {Path(script).name} ended with nothing wrapped, so it did not run on isoshard. Configure it for "
        "FSDP2, so that it calls fully_shard. If it spawns its own ranks, start them with torchrun instead.",
        file=sys.stderr,
    )
