"""The `isoshard` command. It exits 0 if all is well, 1 for a finding, and 2 for bad input."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from .. import _C, __version__
from .._ledger.diverging import Pairing
from .._ledger.timeline import timeline_of
from .._parity import compare, html_of, printable, require_room_for_page
from .._pretrained.export import Options, export
from .._runtime.reduction_tree import tree_from
from .doctor import examine
from .plan import model_for, plan_for
from .running import run_script

FINDING, BAD_INPUT = 1, 2
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("float64", "fp64"), torch.float64),
}


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _export(arguments: argparse.Namespace) -> int:
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else None
    options = Options(dtype, int(arguments.max_shard_gb * 1e9), arguments.merge, arguments.base)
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
    dtype = _DTYPES.get(arguments.dtype)
    report = compare(
        arguments.first,
        arguments.second,
        reference=arguments.reference,
        dtype=dtype,
        progress=_Progress(),
        exact=arguments.exact,
    )
    if page is not None:
        page.write_text(html_of([report]), encoding="utf-8")
    print(json.dumps(report.as_json()) if arguments.json else report.text(None if arguments.all else 20))
    return 0 if report.ok else FINDING


def _diverge(arguments: argparse.Namespace) -> int:
    if arguments.html is not None:
        require_room_for_page(arguments.html)
    pairing = Pairing(arguments.first, arguments.second)
    divergence = pairing.first_difference()
    if arguments.html is not None:
        arguments.html.write_text(timeline_of(pairing, divergence), encoding="utf-8")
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


def _doctor(arguments: argparse.Namespace) -> int:
    with _output_as_errors():
        checks, shows = examine(arguments.backend)
    wrong = sum(check.status == "wrong" for check in checks)
    if shows and arguments.json:
        print(json.dumps({"ok": not wrong, "checks": list(map(asdict, checks))}), flush=True)
    elif shows:
        for check in checks:
            print(f"{check.status:12} {check.name:32} {check.detail}".rstrip())
        is_whole = all(check.status != "untried" for check in checks)
        verdict = "Nothing is wrong." if is_whole else "Nothing that was tried is wrong, but not all was tried."
        print(f"\n{wrong} checks went wrong." if wrong else f"\n{verdict}", flush=True)
    return FINDING if wrong else 0


def _count_up_to(most: int, text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {most}")
    return int(text)


def _rank_count(text: str) -> int:
    return _count_up_to(_C.MOST_PLANNED_RANKS, text)


def _micro_batch_count(text: str) -> int:
    return _count_up_to(_C.MOST_PLANNED_MICRO_BATCHES, text)


def _fan_in(text: str) -> tuple[int, ...]:
    try:
        return tree_from([int(width) for width in text.strip("()").split(",") if width.strip()]).fan_in
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not a list of positive whole numbers, such as 8,4") from None


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 64:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number that fits in 64 bits")
    return int(text)


def _plan(arguments: argparse.Namespace) -> int:
    dtypes = _DTYPES[arguments.stored_dtype], _DTYPES[arguments.dtype]
    plan = plan_for(
        model_for(arguments.model),
        arguments.ranks,
        arguments.shards,
        *dtypes,
        ranks_per_host=arguments.ranks_per_host,
        micro_batches=arguments.micro_batches,
        fan_in=arguments.fan_in,
        device_memory=max(1, int(min(arguments.device_gib, 1 << 20) * (1 << 30))),
    )
    print(json.dumps(asdict(plan)) if arguments.json else plan)
    return 0


def _demo(arguments: list[str]) -> int:
    package = Path(__file__).parents[1]
    # A wheel carries the examples. A checkout has them beside python/.
    examples = package / "examples" if (package / "examples").is_dir() else package.parents[1] / "examples"
    return subprocess.run([sys.executable, examples / "demo.py", *arguments]).returncode


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isoshard", description=__doc__)
    parser.add_argument("--version", action="version", version=f"isoshard {__version__}, torch {torch.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    command = commands.add_parser("compare", help="say whether two runs' gradients or weights differ by a bug")
    kinds = "safetensors or their index, a torch.save dictionary, .npz, or a distributed checkpoint"
    command.add_argument("first", type=Path, metavar="A", help=f"the baseline: {kinds}")
    command.add_argument("second", type=Path, metavar="B", help="the run to judge")
    command.add_argument("--reference", type=Path, help="a more precise run, which tells which of the two is off")
    command.add_argument("--dtype", choices=list(_DTYPES), help="the narrowest dtype that the runs computed in")
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")
    command.add_argument("--exact", action="store_true", help="count any differing bit as a finding")
    command.add_argument("--all", action="store_true", help="list every tensor, not just the worst 20")
    command.set_defaults(run=_compare)

    command = commands.add_parser("diverge", help="find the first step at which two runs' ledgers differ, and say why")
    command.add_argument("first", type=Path, metavar="A", help="a file that ISOSHARD_LEDGER or isoshard.Ledger wrote")
    command.add_argument("second", type=Path, metavar="B", help="the other run's")
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with a timeline")
    command.set_defaults(run=_diverge)

    command = commands.add_parser("doctor", help="check the installation and its collectives, alone or under torchrun")
    command.add_argument("--backend", help="the process group's back end (the device's usual one)")
    command.set_defaults(run=_doctor)

    command = commands.add_parser("plan", help="show the memory and traffic of each strategy for a Hugging Face model")
    command.add_argument("model", help="a config.json, its folder, or a model's name on the hub")
    command.add_argument("--ranks", type=_rank_count, default=8, help="how many ranks train it (8)")
    command.add_argument("--shards", type=_rank_count, help="ranks in each HSDP replica (a host's)")
    command.add_argument("--ranks-per-host", type=_rank_count, help="ranks on each host (8, or what divides the ranks)")
    command.add_argument("--micro-batches", type=_micro_batch_count, help="in a step, over all ranks (one for each)")
    command.add_argument("--fan-in", type=_fan_in, default=(), metavar="A,B", help="the reduction tree (a left fold)")
    command.add_argument("--device-gib", type=_positive, default=80, help="each device's memory (80)")
    command.add_argument("--dtype", choices=list(_DTYPES), default="bfloat16", help="the compute dtype (bfloat16)")
    command.add_argument("--stored-dtype", choices=list(_DTYPES), default="float32", help="of the shards (float32)")
    command.set_defaults(run=_plan)

    command = commands.add_parser("export", help="write a checkpoint's model so that transformers or PEFT loads it")
    command.add_argument("checkpoint", help="a folder or URL from save, Checkpoints, Trainer or stock PyTorch")
    command.add_argument("output", help="a folder, or one .safetensors file")
    command.add_argument("--merge", action="store_true", help="merge a PEFT adapter into the model's weights")
    command.add_argument("--base", help="the folder or hub name of the model that training started from")
    command.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="cast floating-point weights")
    command.add_argument("--max-shard-gb", type=_positive, default=2, help="the size of each file in a folder (2)")
    command.set_defaults(run=_export)

    for command in commands.choices.values():
        command.add_argument("--json", action="store_true", help="print the result as JSON")

    commands.add_parser("demo", help="train a small model on two ranks and on one, and compare the weights")
    command = commands.add_parser("run", help="run a script with isoshard in the place of FSDP2")
    command.add_argument("--reproducible", action="store_true", help="give the same weights on any number of ranks")
    command.add_argument("--seed", type=_seed, help="of a reproducible run, unless the script sets one (0)")
    command.add_argument("--fan-in", type=_fan_in, metavar="A,B", help="its reduction tree (a left fold)")
    command.add_argument("-m", action="store_true", dest="is_module", help="the script is a module, as for python -m")
    command.add_argument("script", type=Path)
    command.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["demo"]:
        return _demo(argv[1:])
    parser = _parser()
    arguments = parser.parse_args(argv)
    if "script" in arguments:
        if not arguments.is_module and not arguments.script.is_file():
            parser.error(f"there is no script {arguments.script}")
        if not arguments.reproducible and (arguments.seed, arguments.fan_in) != (None, None):
            parser.error("--seed and --fan-in need --reproducible. A script's own options go after its name")
        # Its errors keep their tracebacks.
        options = arguments.reproducible, arguments.seed or 0, arguments.fan_in or ()
        run_script(str(arguments.script) if arguments.is_module else arguments.script, arguments.arguments, *options)
        return 0
    try:
        return arguments.run(arguments)
    except (OSError, RuntimeError) as error:
        message = f"isoshard: {str(error).removeprefix('isoshard: ')}"
        if arguments.json:
            print(json.dumps({"error": message}))
        print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)
        return BAD_INPUT
