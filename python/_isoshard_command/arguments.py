"""The command's arguments and help. Torch takes seconds to import, so nothing here does."""

import argparse
import importlib.metadata
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .allowances import ALLOWANCES

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_DTYPE_NAMES = "bfloat16, float16, float32 or float64, which may be written bf16, fp16, fp32 and fp64"
_FAN_IN_HELP = (
    "the reduction tree, which adds the gradients of each A micro-batches first, and then each B of those sums "
    "(default: in fours for a reproducible run, and otherwise one after another, as with '()')"
)
_HELP_WIDTH = 78  # Argparse's own, on a terminal of 80 columns.


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Exits after a request for help, and for arguments that cannot be right."""
    parser = argparse.ArgumentParser(
        prog="isoshard",
        **_help(
            "Sharded data-parallel training for PyTorch, with the same weights on any number of ranks. A command "
            "exits 0 if all is well, 1 for a finding, and 2 for bad input or a full disk.",
            "isoshard demo",
            "isoshard compare --help",
        ),
    )
    parser.add_argument("--version", action=_ShowVersions, nargs=0, help="show the versions of isoshard and torch")
    parser.set_defaults(json=False)
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    _add_demo(commands)
    _add_run(commands)
    for add in (_add_check, _add_compare, _add_diverge, _add_doctor, _add_plan, _add_export):
        add(commands).add_argument("--json", action="store_true", help="print the result as JSON")

    arguments = parser.parse_args(argv)
    error = commands.choices[arguments.command].error
    if "script" in arguments and not arguments.is_module and not arguments.script.is_file():
        error(f"there is no script {arguments.script}")
    if (
        "script" in arguments
        and not arguments.snapshots
        and (arguments.snapshots, arguments.snapshot_every) != (None,) * 2
    ):
        error("--snapshots needs a folder, and --snapshot-every needs --snapshots")
    is_plain_run = arguments.command == "run" and not arguments.reproducible
    if is_plain_run and (arguments.seed, arguments.fan_in, arguments.micro_batches, arguments.allow) != (
        None,
        None,
        None,
        [],
    ):
        error("--seed, --micro-batches, --fan-in and --allow need --reproducible. A script's options go after its name")
    return arguments


class _ShowVersions(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        import torch

        print(f"isoshard {importlib.metadata.version('isoshard')}, torch {torch.__version__}")
        parser.exit()


def _help(description: str, *examples: str) -> dict[str, Any]:
    return {
        "description": textwrap.fill(description, _HELP_WIDTH, break_on_hyphens=False),
        "epilog": "\n  ".join(["examples:" if len(examples) > 1 else "example:", *examples]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def _add_demo(commands: Any) -> None:
    command = commands.add_parser(
        "demo",
        help="lose a host, and end with an undisturbed run's weights",
        **_help(
            "Trains a small language model twice: on one rank, and then on two local hosts, of which one is killed. "
            "It exits 0 if the two runs end with the same weights, bit for bit. It downloads nothing.",
            "isoshard demo --text book.txt --steps 20",
        ),
    )
    command.add_argument("--text", type=Path, metavar="FILE", help="the text to train on (default: Python's manual)")
    command.add_argument("--steps", type=int, metavar="N", help="how many steps each run takes")


def _add_run(commands: Any) -> None:
    command = commands.add_parser(
        "run",
        help="run a script with isoshard in the place of FSDP2",
        **_help(
            "Runs a training script as python would, with isoshard in the place of FSDP2. With --reproducible, the "
            "script ends with the same weights on any number of ranks, provided that a step has the same "
            "micro-batches. If something else would change them, it stops at the first step and names the fix.",
            "torchrun --nproc-per-node 4 -m isoshard run train.py --lr 3e-4",
            "torchrun --nproc-per-node 4 -m isoshard run --reproducible train.py",
            "torchrun --max-restarts 5 -m isoshard run --reproducible --snapshots /dev/shm train.py",
        ),
    )
    _add_script(command, "give the same weights on any number of ranks")


def _add_check(commands: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(
        "check",
        help="say whether a script gives the same weights on several rank counts",
        **_help(
            "Runs a training script's first steps on this machine as run --reproducible would, once for each rank "
            "count, and compares the runs. It exits 1 if they differ or one is refused, and says what to change. It "
            "allows all that --allow can, and if the runs agree it prints the options that the script needs. The "
            "saves of isoshard and of the trainers are skipped, but the script's own writes still happen.",
            "isoshard check train.py --lr 3e-4",
            "isoshard check --ranks 1,2,4 --steps 20 train.py",
        ),
    )
    add = command.add_argument
    add("--ranks", type=_counts, default=(1, 2), metavar="A,B", help="the rank counts to compare (default: 1,2)")
    add("--steps", type=_count, default=5, metavar="N", help="how many optimizer steps each run takes (default: 5)")
    _add_script(command, "always on here")
    return command


def _add_script(command: argparse.ArgumentParser, switch_help: str) -> None:
    add = command.add_argument
    add("--reproducible", action="store_true", help=switch_help)
    add(
        "--seed",
        type=_seed,
        metavar="N",
        help="for a reproducible run whose script sets no seed (default: 0)",
    )
    size_help = (
        "for a reproducible run: the micro-batches in a step, over all ranks. It overrides a trainer's accumulation"
    )
    add("--micro-batches", type=_count, metavar="M", help=size_help)
    add("--fan-in", type=_fan_in, metavar="A,B", help=f"for a reproducible run: {_FAN_IN_HELP}")
    names = "; ".join(f"{name}: {meaning.rstrip('.')}" for name, meaning in ALLOWANCES.items()).replace("%", "%%")
    allow_help = f"for a reproducible run: lift one error, once check has shown that it is safe. Repeatable. {names}"
    add("--allow", action="append", default=[], choices=ALLOWANCES, metavar="NAME", help=allow_help)
    folder_help = "keep the run's state in this folder of each host's own, and on another host, to restart from"
    add("--snapshots", metavar="FOLDER", help=folder_help)
    every_help = "take a snapshot every N steps (default: as often as costs 1%% of the time)"
    add("--snapshot-every", type=_count, metavar="N", help=every_help)
    add("-m", action="store_true", dest="is_module", help="the script is a module, as for python -m")
    add("script", type=Path, help="the training script")
    add("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def _add_compare(commands: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(
        "compare",
        help="say whether two runs' gradients or weights differ by a bug",
        **_help(
            "Compares two runs' gradients or weights, tensor by tensor, and says whether rounding explains the "
            "difference. If not, it names the likely cause and exits 1. Write the gradients of any PyTorch model "
            "with isoshard.dump_gradients(model, path). It also reads safetensors files and their index, torch.save "
            "dictionaries, .npz files, and any checkpoint that export reads.",
            "isoshard compare ddp.safetensors fsdp2.safetensors --html report.html",
        ),
    )
    add = command.add_argument
    add("first", metavar="A", help="the run that you trust")
    add("second", metavar="B", help="the run to judge")
    add("--reference", metavar="R", help="a more precise run, which tells which of the two is off")
    add("--dtype", type=_dtype, help=f"the narrowest dtype that the runs computed in: {_DTYPE_NAMES}")
    add("--html", type=Path, metavar="FILE", help="also write a page with plots")
    add("--exact", action="store_true", help="count any differing bit as a finding")
    add("--all", action="store_true", help="list every tensor, not just the worst 20")
    return command


def _add_diverge(commands: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(
        "diverge",
        help="find the first step at which two runs differ, and say why",
        **_help(
            "Finds the first step, micro-batch and parameter at which two runs differ, and says why. It reads their "
            "ledgers: files with a fingerprint of every step, which a run writes if ISOSHARD_LEDGER names one. It "
            "exits 1 if there is a difference.",
            "ISOSHARD_LEDGER=a.ledger isoshard run --reproducible train.py",
            "isoshard diverge a.ledger b.ledger",
        ),
    )
    command.add_argument("first", type=Path, metavar="A", help="one run's ledger")
    command.add_argument("second", type=Path, metavar="B", help="the other run's ledger")
    command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with a timeline")
    return command


def _add_doctor(commands: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(
        "doctor",
        help="check the installation and its collectives",
        **_help(
            "Checks that all ranks have the same software, and that known values come back right through the back "
            "end and through isoshard. Without torchrun it starts a rank for each GPU, or two on the CPU. It exits 1 "
            "if a result is wrong.",
            "isoshard doctor",
            "torchrun --nproc-per-node 8 -m isoshard doctor",
        ),
    )
    command.add_argument("--backend", help="such as nccl or gloo (default: the device's usual one)")
    return command


def _add_plan(commands: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(
        "plan",
        help="show the memory and traffic of each way to shard a model",
        **_help(
            "Works out the memory and the network traffic of each way to shard a Hugging Face model, and recommends "
            "a mesh and a reduction tree. It needs the model's configuration, but no weights and no GPU.",
            "isoshard plan config.json --ranks 64 --micro-batches 256 --device-gib 80",
        ),
    )
    add = command.add_argument
    add("model", help="a config.json, its folder, or a model's name on the hub")
    add("--ranks", type=_count, default=8, metavar="N", help="how many ranks train it (default: 8)")
    add("--shards", type=_count, metavar="N", help="ranks in each HSDP replica (default: those of one host)")
    add("--ranks-per-host", type=_count, metavar="N", help="default: 8, or else 4, 2 or 1, whichever divides the ranks")
    add("--micro-batches", type=_count, metavar="N", help="in a step, over all ranks (default: one for each rank)")
    add("--reproducible", action="store_true", help="plan a trainer's run under the switch")
    add("--fan-in", type=_fan_in, metavar="A,B", help=_FAN_IN_HELP)
    add("--device-gib", type=_positive, default=80, metavar="GIB", help="each device's memory (default: 80)")
    add("--dtype", type=_dtype, default="bfloat16", help=f"the compute dtype: {_DTYPE_NAMES} (default: bfloat16)")
    add("--stored-dtype", type=_dtype, default="float32", metavar="DTYPE", help="of the shards (default: float32)")
    return command


def _add_export(commands: Any) -> argparse.ArgumentParser:
    command = commands.add_parser(
        "export",
        help="turn a checkpoint into a model that transformers or PEFT loads",
        **_help(
            "Turns a sharded checkpoint into a folder that from_pretrained loads, or into an adapter for PEFT. It "
            "runs in one process, and never overwrites anything.",
            "isoshard export run/latest my-model --dtype bfloat16",
        ),
    )
    add = command.add_argument
    add("checkpoint", help="a folder or URL from isoshard, transformers.Trainer or torch.distributed.checkpoint")
    add("output", help="a new folder, or one .safetensors file")
    add("--merge", action="store_true", help="merge a PEFT adapter into the model's weights")
    add("--base", metavar="MODEL", help="the folder or hub name of the model that training started from")
    add("--dtype", type=_dtype, help=f"cast floating-point weights to {_DTYPE_NAMES}")
    add("--max-shard-gb", type=_positive, default=2, metavar="GB", help="the size of each file (default: 2)")
    return command


def _dtype(text: str) -> str:
    """Gives torch's name for it."""
    if (name := _DTYPES.get(text, text)) not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text} is not {_DTYPE_NAMES}")
    return name


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _count(text: str) -> int:
    """The engine has narrower limits, and names them. This one is that of its integers."""
    if not text.isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number that fits in 31 bits")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    if "," not in text:
        raise argparse.ArgumentTypeError(f"{text} is not a list of two or more rank counts, such as 1,2")
    return tuple(_count(part.strip()) for part in text.split(","))


def _fan_in(text: str) -> tuple[int, ...]:
    widths = [width.strip() for width in text.strip("()").split(",") if width.strip()]
    if not all(width.isdecimal() and int(width) > 0 for width in widths):
        raise argparse.ArgumentTypeError(f"{text} is not a list of positive whole numbers, such as 8,4")
    return tuple(map(int, widths))


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 64:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number that fits in 64 bits")
    return int(text)
