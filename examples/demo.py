"""Runs loop.py undisturbed, and then on two hosts of which one is killed. It fails unless the weights are identical."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import corpus
import loop

SHOWN = ("Step ", "Sample: ", "Weights: ", "isoshard: recovered")
# Torchrun's usual waits are for real clusters.
WAITS = "last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=3"


def run_rank(arguments: argparse.Namespace) -> None:
    def lose_host(step: int) -> None:
        if os.environ["ISOSHARD_HOST"] == "second" and step > arguments.steps // 2:
            print(f"Step {step}: the second host is killed", flush=True)
            os.kill(os.getppid(), signal.SIGKILL)  # Its torchrun.
            os.kill(os.getpid(), signal.SIGKILL)

    loop.train(arguments.as_rank, arguments.text, arguments.steps, lose_host)


def hash_after(title: str, hosts: list[str], arguments: argparse.Namespace) -> str:
    """Each host is a torchrun on this machine, with one rank and a folder of its own."""
    print(f"\n{title}", flush=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}", "--rdzv-id=demo"]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        script = [__file__, f"--as-rank={folder}/run", f"--steps={arguments.steps}"]
        script += [f"--text={arguments.text}"] if arguments.text else []
        reader, writer = os.pipe()
        agents = []
        for host in hosts:
            command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes=1:{len(hosts)}", "--max-restarts=2"]
            command += [*meeting, "--local-addr=127.0.0.1", f"--rdzv-conf=is_host={host == hosts[0]},{WAITS}"]
            command += ["-m", "isoshard", "run", f"--snapshots={folder}/{host}"]
            command += [f"--snapshot-every={max(1, arguments.steps // 25)}", *script]
            variables = {"ISOSHARD_HOST": host, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            agent = subprocess.Popen(command, env=os.environ | variables, stdout=writer, stderr=writer)
            agents.append(stack.enter_context(agent))
            stack.callback(agent.terminate)
        os.close(writer)
        output = ""
        for line in stack.enter_context(open(reader, errors="replace")):
            output += line
            print(line * line.startswith(SHOWN), end="", flush=True)
        if agents[0].wait() != 0:
            raise SystemExit(f"{output}The run failed: see above.")
    if len(hosts) > 1 and "the second host is killed" not in output:
        raise SystemExit("The run ended before the second host had joined it. Give it more steps.")
    return output.rpartition("Weights: ")[2].split()[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="isoshard demo", description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file to train on (default: the Python manual)")
    parser.add_argument("--steps", type=int, default=loop.STEPS)
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.as_rank is not None:
        return run_rank(arguments)
    corpus.read_text(arguments.text)  # A bad file gets one message, not one from each rank.
    undisturbed = hash_after("On one rank, undisturbed", ["first"], arguments)
    disturbed = hash_after("Sharded over two hosts, of which one will be lost", ["first", "second"], arguments)
    if disturbed != undisturbed:
        raise SystemExit("\nThe weights differ.")
    print("\nThe weights are identical, bit for bit.")


if __name__ == "__main__":
    main()
