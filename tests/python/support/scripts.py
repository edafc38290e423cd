"""Runs a script on ranks with torchrun's variables, in forked processes, which need not import torch again."""

import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path

import torch

from cluster import processes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _run(arguments, environment, output):
    torch.set_num_threads(1)
    os.environ.update(environment)
    sys.argv[:] = arguments
    with open(output, "a") as sys.stdout:
        runpy.run_path(arguments[0], run_name="__main__")


def output_of(script, *options, ranks=None):
    """Without `ranks`, as plain `python` would run it."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    common |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    environments = [common | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks or 0)] or [{}]
    with tempfile.NamedTemporaryFile() as output:
        arguments = [str(argument) for argument in (script, *options)]
        started = [processes.Process(target=_run, args=(arguments, each, output.name)) for each in environments]
        try:
            for process in started:
                process.start()
            for process in started:
                process.join(300)
                assert process.exitcode == 0
        finally:
            for process in started:
                process.kill()
        return Path(output.name).read_text()
