"""Runs train.py sharded on two ranks, then replicated on one, and fails unless the weights are identical."""

import argparse
import subprocess
import sys
from pathlib import Path

import corpus

TRAIN = str(Path(__file__).with_name("train.py"))
ON_TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def hash_after(title: str, command: list[str]) -> str:
    print(f"\n{title}", flush=True)
    result = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, text=True)
    print(result.stdout, end="", flush=True)
    if result.returncode != 0:
        raise SystemExit("The run failed: see above.")
    return result.stdout.rpartition("Weights: ")[2].split()[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="isoshard demo", description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file to train on (default: the Python manual)")
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    corpus.read_text(arguments.text)  # A bad file gets one message, not one from each rank.
    options = [f"--{name}={value}" for name, value in vars(arguments).items() if value is not None]

    sharded = hash_after("Sharded on two ranks", [*ON_TWO_RANKS, TRAIN, *options])
    replicated = hash_after("Replicated on one rank", [TRAIN, *options, "--strategy=replicate"])
    print(f"\nTwo ranks, sharded:   {sharded}\nOne rank, replicated: {replicated}")
    if sharded != replicated:
        raise SystemExit("The weights differ.")
    print("The weights are identical, bit for bit.")


if __name__ == "__main__":
    main()
