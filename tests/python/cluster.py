"""Real rank processes, started once and reused. Each job gets a new process group."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

MOST_RANKS = 4
TRANSPORTS = ("shm", "c10d")

# Forking from a server that has already imported torch makes a new rank cheap.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["torch", "torch.distributed.checkpoint", "isoshard", "pytest", "transformers.modeling_utils"]
)


class Died:
    """The result of a rank whose process ended."""


def _serve(pipe):
    torch.set_num_threads(1)
    baseline = dict(os.environ)
    while (job := pipe.recv()) is not None:
        module, name, arguments, rank, ranks, rendezvous, environment = job
        os.environ.clear()
        os.environ.update(baseline | environment)
        try:
            if ranks:
                store = dist.FileStore(rendezvous, ranks)
                dist.init_process_group(
                    "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120)
                )
            result = (None, getattr(importlib.import_module(module), name)(**arguments))
        except BaseException:
            result = (traceback.format_exc(), None)
        pipe.send(result)
        pipe.recv()  # No rank leaves the group while another may still be talking to it.
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect(1)


class Cluster:
    def __init__(self):
        self._workers = []

    def run(self, function, ranks, transport="auto", environment=None, may_die=False, timeout=300, **arguments):
        """Calls a module-level function on each rank, and returns the results. With 0 ranks there is no group."""
        while len(self._workers) < max(ranks, 1):
            ours, theirs = processes.Pipe()
            process = processes.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        workers = self._workers[: max(ranks, 1)]
        settings = {"ISOSHARD_TRANSPORT": transport, "ISOSHARD_POISON": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, (_, pipe) in enumerate(workers):
                    job = (function.__module__, function.__name__, arguments, rank, ranks, f"{folder}/store")
                    pipe.send((*job, settings | (environment or {})))
                results = self._collect(workers, may_die, timeout)
            except BaseException:
                self.stop()
                raise
            if Died in results:
                self.stop()
            else:
                for _, pipe in workers:
                    pipe.send("leave")
        return results

    @staticmethod
    def _collect(workers, may_die, timeout):
        pending = {pipe: rank for rank, (_, pipe) in enumerate(workers)}
        results = [None] * len(workers)
        deadline = time.monotonic() + timeout
        while pending:
            # A dead rank's pipe stays open in any child that it forked.
            ready = wait(list(pending), 0.2)
            assert time.monotonic() < deadline, f"ranks {sorted(pending.values())} hang"
            for pipe, rank in list(pending.items()):
                if pipe not in ready and (workers[rank][0].is_alive() or pipe.poll()):
                    continue
                failure, results[rank] = None, Died
                with contextlib.suppress(EOFError, ConnectionError):
                    if pipe in ready:
                        failure, results[rank] = pipe.recv()
                assert failure is None, f"on rank {rank}:\n{failure}"
                assert may_die or results[rank] is not Died, f"rank {rank} died"
                del pending[pipe]
        return results

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []
