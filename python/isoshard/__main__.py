"""The `isoshard` command. It exits 0 if all is well, 1 for a finding, and 2 for bad input."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from ._checkpoints import export

BAD_INPUT = 2


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _export(arguments: argparse.Namespace) -> int:
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else None
    shard_bytes = int(arguments.max_shard_gb * 1e9)
    done = export(arguments.checkpoint, arguments.output, dtype, shard_bytes, lambda line: print(line, file=sys.stderr))
    if arguments.json:
        print(json.dumps(asdict(done)))
    else:
        print(f"Exported {done.tensors} tensors ({done.bytes / 1e6:.1f} MB) to {arguments.output}.")
        if done.skipped:
            print(f"Left out, since they are not tensors: {', '.join(done.skipped)}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isoshard", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")

    command = commands.add_parser("export", help="write a checkpoint's model as safetensors that transformers loads")
    command.add_argument("checkpoint", type=Path, help="a folder from isoshard.save or torch.distributed.checkpoint")
    command.add_argument("output", type=Path, help="a folder, or one .safetensors file")
    command.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="cast floating-point weights")
    command.add_argument("--max-shard-gb", type=_positive, default=2, help="the size of each file in a folder (2)")
    command.set_defaults(run=_export)

    for command in commands.choices.values():
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (OSError, RuntimeError) as error:
        message = f"isoshard: {str(error).removeprefix('isoshard: ')}"
        if arguments.json:
            print(json.dumps({"error": message}))
        print(message, file=sys.stderr)
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
