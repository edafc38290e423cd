"""Runs a script on ranks with torchrun's variables, in forked processes, which need not import torch again."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from cluster import as_a_host_of_its_own, processes
from hosts import free_port
from isoshard.__main__ import main


def _run(arguments, environment, output):
    gc.freeze()
    torch.set_num_threads(1)
    os.environ.update(environment)
    sys.argv[:] = arguments
    with open(output, "a") as sys.stdout:
        try:
            if arguments[0] == "isoshard":
                main(arguments[1:])
            elif arguments[0] == "-m":
                del sys.argv[0]
                runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, str(Path(arguments[0]).parent))
                runpy.run_path(arguments[0], run_name="__main__")
        except Exception as error:
            print(repr(error))
            raise


def _serve(pipe, modules, shares_a_gpu):
    for module in modules:
        importlib.import_module(module)
    while (job := pipe.recv()) is not None:
        try:
            forking = multiprocessing.get_context("fork")
            pipe.send(output_of(*job[0], ranks=job[1], processes=forking, shares_a_gpu=shares_a_gpu))
        except AssertionError as error:
            pipe.send(error)


@contextlib.contextmanager
def having_imported(*modules, shares_a_gpu=False):
    """Gives an `output_of` whose ranks fork from a process that has imported these, which takes seconds."""
    ours, theirs = processes.Pipe()
    server = processes.Process(target=_serve, args=(theirs, modules, shares_a_gpu))
    server.start()
    theirs.close()

    def run(*arguments, ranks=None):
        ours.send((arguments, ranks))
        if isinstance(output := ours.recv(), AssertionError):
            raise output
        return output

    try:
        yield run
    finally:
        ours.send(None)
        server.join()


def through_torchrun(*arguments, ranks):
    """As `output_of`, on ranks that have imported nothing yet. It takes seconds longer, and returns nothing."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", *["-m"] * (arguments[0] == "isoshard"), *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, env=environment, check=True, timeout=300)


def output_of(script, *options, ranks=None, processes=processes, shares_a_gpu=False):
    """Without `ranks`, as plain `python` would run it. The script may be "isoshard" or "-m"."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    common |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    environments = [common | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(ranks or 0)] or [{}]
    for rank, environment in enumerate(environments if shares_a_gpu else []):
        environment |= as_a_host_of_its_own(rank) | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        environment |= {"GROUP_RANK": str(rank), "TORCHELASTIC_RUN_ID": "shared"}
    with tempfile.NamedTemporaryFile() as output:
        arguments = [str(argument) for argument in (script, *options)]
        started = [processes.Process(target=_run, args=(arguments, each, output.name)) for each in environments]
        try:
            for process in started:
                process.start()
            for process in started:
                process.join(300)
                assert process.exitcode == 0, Path(output.name).read_text()
        finally:
            for process in started:
                process.kill()
        return Path(output.name).read_text()
