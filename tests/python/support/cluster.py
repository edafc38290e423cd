"""Real rank processes, started once and reused. Each job gets a new process group."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import simulator

TRANSPORTS = ("shm", "c10d")
SECONDS_TO_START = 60
OPTIONAL_ON_GPUS = ("torchao", "bitsandbytes")

# Forking from a server that has already imported torch makes a new rank cheap.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["torch", "torch.distributed.checkpoint", "isoshard", "pytest", "transformers.trainer", "lightning"]
)


class Died:
    """The result of a rank whose process ended or was stopped."""


class Skipped(str):
    """The result of a rank that skipped the test: the reason."""


def as_a_host_of_its_own(rank):
    """NCCL refuses two ranks on one GPU, unless they seem to be on different hosts. They then talk over loopback."""
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _take_device(device, rank):
    """Tensors are made on it unless a test says otherwise."""
    if device == simulator.DEVICE:
        simulator.load()
    elif device == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=False)
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if device != "cpu":
        torch.set_default_device(device)


def _serve(pipe, device, backend, place):
    gc.freeze()  # Each collection would go through all that has been imported.
    # A loader's worker would crash if it collected an earlier test's Gloo group, whose threads it lacks.
    os.register_at_fork(after_in_child=gc.freeze)
    faulthandler.register(signal.SIGUSR2, sys.__stderr__)
    torch.set_num_threads(1)
    _take_device(device, place)
    baseline = dict(os.environ)
    while (job := pipe.recv()) is not None:
        module, name, arguments, rank, ranks, rendezvous, environment = job
        os.environ.clear()
        os.environ.update(baseline | environment)
        try:
            if ranks:
                store = dist.FileStore(rendezvous, ranks)
                dist.init_process_group(
                    backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120)
                )
            result = (None, getattr(importlib.import_module(module), name)(**arguments))
            assert device != simulator.DEVICE or (races := simulator.take_report().races) == [], races
        except pytest.skip.Exception as skipped:
            result = (None, Skipped(skipped.msg))
        except BaseException as error:
            is_optional = device == "cuda" and isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_ON_GPUS
            result = (None, Skipped(error)) if is_optional else (traceback.format_exc(), None)
        pipe.send(result)
        pipe.recv()  # No rank leaves the group while another may still be talking to it.
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect(1)


def _is_running(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] not in "TZ"
    return False


def _print_stacks(workers):
    for rank, (process, _) in enumerate(workers):
        print(f"The stack of rank {rank}:", file=sys.__stderr__, flush=True)
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR2)
        time.sleep(0.2)


class Cluster:
    def __init__(self, device="cpu", backend=None, timeout=300):
        self.device, self.timeout = device, timeout
        self.backend = backend or {"cpu": "gloo", "cuda": "nccl", simulator.DEVICE: f"{simulator.DEVICE}:gloo"}[device]
        if (device, backend) == ("cuda", "gloo"):
            self.backend = "cpu:gloo,cuda:gloo"  # Given plain "gloo", older torch makes a CUDA mesh use NCCL.
        self._workers = {}
        self._shares_gpus = False

    def _worker(self, rank):
        if rank not in self._workers:
            ours, theirs = processes.Pipe()
            process = processes.Process(target=_serve, args=(theirs, self.device, self.backend, rank))
            process.start()
            theirs.close()
            self._workers[rank] = (process, ours)
        return self._workers[rank]

    def run(self, function, ranks, transport="auto", environment=None, may_die=False, timeout=None, **arguments):
        """Calls a module-level function on each rank, and returns the results. With 0 ranks there is no group."""
        shares_gpus = self.backend == "nccl" and max(ranks, 2) > torch.cuda.device_count()
        if shares_gpus != self._shares_gpus:
            self.stop()  # NCCL reads its host's name once in a process.
            self._shares_gpus = shares_gpus
        timeout = timeout or self.timeout + SECONDS_TO_START * (not self._workers.keys() >= {*range(max(ranks, 1))})
        workers = [self._worker(rank) for rank in range(max(ranks, 1))]
        settings = {"ISOSHARD_TRANSPORT": transport, "ISOSHARD_POISON": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, (_, pipe) in enumerate(workers):
                    job = (function.__module__, function.__name__, arguments, rank, ranks, f"{folder}/store")
                    sharing = as_a_host_of_its_own(rank) if shares_gpus else {}
                    pipe.send((*job, settings | sharing | (environment or {})))
                results = self._collect(workers, may_die, timeout)
            except BaseException:
                self.stop()
                raise
            self.stop([rank for rank, result in enumerate(results) if result is Died])
            for (_, pipe), result in zip(workers, results, strict=True):
                if result is not Died:
                    pipe.send("leave")
        if all(isinstance(result, Skipped) for result in results):
            pytest.skip(results[0])
        assert not any(isinstance(result, Skipped) for result in results), "only some ranks skipped"
        return results

    @staticmethod
    def _collect(workers, may_die, timeout):
        pending = {pipe: rank for rank, (_, pipe) in enumerate(workers)}
        results = [None] * len(workers)
        deadline = time.monotonic() + timeout
        while pending:
            # A dead rank's pipe stays open in any child that it forked.
            ready = wait(list(pending), 0.2)
            if time.monotonic() > deadline:
                _print_stacks(workers)
                raise AssertionError(f"ranks {sorted(pending.values())} hang")
            for pipe, rank in list(pending.items()):
                if pipe not in ready and (_is_running(workers[rank][0]) or pipe.poll()):
                    continue
                failure, results[rank] = None, Died
                with contextlib.suppress(EOFError, ConnectionError):
                    if pipe in ready:
                        failure, results[rank] = pipe.recv()
                assert failure is None, f"on rank {rank}:\n{failure}"
                assert may_die or results[rank] is not Died, f"rank {rank} died"
                del pending[pipe]
        return results

    def stop(self, ranks=None):
        for rank in list(self._workers) if ranks is None else ranks:
            process, _ = self._workers.pop(rank)
            process.kill()
            process.join()
