"""The `isoshard` command. It exits 0 if all is well, 1 for a finding, and 2 for bad input or a full disk."""

import argparse
import errno
import itertools
import json
import logging
import os
import runpy
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

import torch

from _isoshard_command import refuse
from _isoshard_command.allowances import ALLOWANCES
from _isoshard_command.arguments import parse

from ..._checkpoints import snapshots
from ..._torch.patches import PATCHES, TESTED
from ..._wrap.runtime.reduction_tree import tree_from
from ..check.comparing import check as check_script
from ..ledger.diverging import Pairing
from ..ledger.timeline import timeline_of
from ..parity.comparing import compare
from ..parity.page import html_of, require_room_for_page, write_page
from ..pretrained.export import Options, export
from .doctor import examine
from .plan import model_for, plan_for
from .running import run_script

FINDING = 1


def _dtype(name: str | None) -> torch.dtype | None:
    return getattr(torch, name) if name else None


def _export(arguments: argparse.Namespace) -> int:
    shard_bytes = int(min(arguments.max_shard_gb, 1e9) * 1e9)
    options = Options(_dtype(arguments.dtype), shard_bytes, arguments.merge, arguments.base)
    done = export(arguments.checkpoint, arguments.output, options, lambda line: print(line, file=sys.stderr))
    if arguments.json:
        print(json.dumps(asdict(done)))
    else:
        print(f"Exported {done.tensors} tensors ({done.bytes / 1e6:.1f} MB) to {arguments.output}.")
        if done.skipped:
            print(f"Left out, since they are not tensors: {', '.join(done.skipped)}")
        for note in done.notes:
            print(note)
    return 0


class _Progress:
    """Silent for the first seconds, which is all that most comparisons take."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 2

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due:
            is_live = sys.stderr.isatty()
            print(f"Compared {done} of {total} tensors", end="\r" if is_live else "\n", file=sys.stderr, flush=True)
            self._due = time.monotonic() + (0.2 if is_live else 5)


def _compare(arguments: argparse.Namespace) -> int:
    page = arguments.html
    if page is not None:
        require_room_for_page(page)
    report = compare(
        arguments.first,
        arguments.second,
        reference=arguments.reference,
        dtype=_dtype(arguments.dtype),
        progress=_Progress(),
        exact=arguments.exact,
    )
    if page is not None:
        write_page(page, html_of([report]))
    print(json.dumps(report.as_json()) if arguments.json else report.text(None if arguments.all else 20))
    return 0 if report.ok else FINDING


def _diverge(arguments: argparse.Namespace) -> int:
    if arguments.html is not None:
        require_room_for_page(arguments.html)
    pairing = Pairing(arguments.first, arguments.second)
    divergence = pairing.first_difference()
    if arguments.html is not None:
        write_page(arguments.html, timeline_of(pairing, divergence))
    print(json.dumps(divergence.as_json()) if arguments.json else divergence.text())
    return 0 if divergence.ok else FINDING


@contextmanager
def _output_as_errors() -> Iterator[None]:
    """Back ends print notes of their own, which would spoil the report."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


def _print_patches() -> None:
    for (when, library), patches in itertools.groupby(PATCHES, lambda patch: (patch.when, patch.library)):
        print(f"What {when} patches in {library}, tested on {TESTED[library]}:")
        print("".join(f"  {', '.join(patch.targets.split())}\n      {patch.reason}.\n" for patch in patches))


def _doctor(arguments: argparse.Namespace) -> int:
    with _output_as_errors():
        checks, shows = examine(arguments.backend)
    wrong = sum(check.status == "wrong" for check in checks)
    if shows and arguments.json:
        patches = [patch._asdict() | {"tested_on": TESTED[patch.library]} for patch in PATCHES]
        print(json.dumps({"ok": not wrong, "checks": list(map(asdict, checks)), "patches": patches}), flush=True)
    elif shows:
        _print_patches()
        for check in checks:
            print(f"{check.status:12} {check.name:32} {check.detail}".rstrip())
        is_whole = all(check.status != "untried" for check in checks)
        verdict = "Nothing is wrong." if is_whole else "Nothing that was tried is wrong, but not all was tried."
        print(f"\n{wrong} checks went wrong." if wrong else f"\n{verdict}", flush=True)
    return FINDING if wrong else 0


def _plan(arguments: argparse.Namespace) -> int:
    plan = plan_for(
        model_for(arguments.model),
        arguments.ranks,
        arguments.shards,
        getattr(torch, arguments.stored_dtype),
        getattr(torch, arguments.dtype),
        ranks_per_host=arguments.ranks_per_host,
        micro_batches=arguments.micro_batches,
        fan_in=arguments.fan_in,
        is_reproducible=arguments.reproducible,
        device_memory=max(1, int(min(arguments.device_gib, 1 << 20) * (1 << 30))),
    )
    print(json.dumps(asdict(plan)) if arguments.json else plan)
    return 0


def _demo(arguments: argparse.Namespace) -> int:
    package = Path(__file__).parents[2]
    # A wheel carries the examples. A checkout has them beside python/.
    examples = package / "examples" if (package / "examples").is_dir() else package.parents[1] / "examples"
    options = [f"--{name}={value}" for name in ("text", "steps") if (value := getattr(arguments, name)) is not None]
    sys.argv, sys.path = ["demo.py", *options], [str(examples), *sys.path]
    runpy.run_path(str(examples / "demo.py"), run_name="__main__")
    return 0


def _run(arguments: argparse.Namespace) -> int:
    script = str(arguments.script) if arguments.is_module else arguments.script
    switch = {"seed": arguments.seed or 0, "fan_in": arguments.fan_in, "allow": arguments.allow}
    switch["micro_batches"] = arguments.micro_batches
    keeping: AbstractContextManager[None] = nullcontext()
    if arguments.snapshots is not None:
        options = [arguments.reproducible, switch | {"allow": None}]
        try:
            job = snapshots.Job(arguments.snapshots, arguments.snapshot_every, script, arguments.arguments, options)
        except RuntimeError as error:
            return refuse(error, as_json=False)
        keeping = snapshots.keeping(job)
    try:
        with keeping:
            run_script(script, arguments.arguments, switch if arguments.reproducible else None)
    except RuntimeError as error:
        # Ranks tell each other of a failure as text.
        is_full = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        if not (is_full and str(error).startswith("isoshard: ")):
            raise
        return refuse(error, as_json=False)
    return 0


def _check(arguments: argparse.Namespace) -> int:
    options = ["--reproducible", f"--seed={arguments.seed or 0}", *(f"--allow={name}" for name in ALLOWANCES)]
    options += [] if arguments.fan_in is None else [f"--fan-in={','.join(map(str, arguments.fan_in))}"]
    options += [] if arguments.micro_batches is None else [f"--micro-batches={arguments.micro_batches}"]
    command = ["run", *options, *["-m"] * arguments.is_module, str(arguments.script), *arguments.arguments]
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # That ends the ranks too.
    try:
        outcome = check_script(command, arguments.ranks, arguments.steps)
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(json.dumps(asdict(outcome)) if arguments.json else outcome.text())
    return 0 if outcome.ok else FINDING


_COMMANDS = {
    "check": _check,
    "compare": _compare,
    "demo": _demo,
    "diverge": _diverge,
    "doctor": _doctor,
    "export": _export,
    "plan": _plan,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        tree_from(getattr(arguments, "fan_in", None) or ())  # Only the engine knows a tree's limits.
    except ValueError as error:
        return refuse(error, arguments.json)
    if arguments.command == "run":
        return _run(arguments)  # A script's errors keep their tracebacks.
    # Libraries log remarks as they are imported and build a model, which would bury a refusal's one line.
    logging.disable(logging.NOTSET if arguments.command == "doctor" else logging.WARNING)
    try:
        status = _COMMANDS[arguments.command](arguments)
        sys.stdout.flush()  # It may be a file on a full disk.
        return status
    except (OSError, RuntimeError) as error:
        return refuse(error, arguments.json)
    finally:
        logging.disable(logging.NOTSET)
