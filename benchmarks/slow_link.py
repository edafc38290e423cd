"""Two hosts on a slow link. They are network namespaces of this machine, which needs root and iproute2."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
from hosts import LINK, two_hosts  # type: ignore[import-not-found]

HOSTS = 2


def parser(description: str | None, ranks_per_host: int, megabits: int = 200) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--megabits", type=int, default=megabits, help="a second, in each direction (%(default)s)")
    made.add_argument("--ranks-per-host", type=int, default=ranks_per_host)
    made.add_argument("--host", type=int, help=argparse.SUPPRESS)
    made.add_argument("--folder", help=argparse.SUPPRESS)
    return made


class Host:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.number, self._size, self._folder, self._jobs = (
            arguments.host,
            arguments.ranks_per_host,
            arguments.folder,
            0,
        )

    def run(self, body: Callable[..., None], *args: Any, watch: Callable[[list[int]], None] | None = None) -> None:
        """One job. Its ranks fork, so that torch is in memory once. `watch` gets their processes, again and again."""
        self._jobs += 1
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=self._run_rank, args=(place, body, args)) for place in range(self._size)]
        for rank in ranks:
            rank.start()
        while watch is not None and all(rank.is_alive() for rank in ranks):
            watch([rank.pid or 0 for rank in ranks])
            time.sleep(0.005)
        for rank in ranks:
            rank.join()
        if any(rank.exitcode for rank in ranks):
            sys.exit(1)

    def _run_rank(self, place: int, body: Callable[..., None], args: tuple[Any, ...]) -> None:
        rank, ranks = self.number * self._size + place, HOSTS * self._size
        names = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": place, "LOCAL_WORLD_SIZE": self._size}
        # Trainers read the address, but do not use it, since the group exists.
        os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        dist.init_process_group("gloo", Path(self._folder, str(self._jobs)).as_uri(), rank=rank, world_size=ranks)
        body(*args)
        dist.barrier()
        dist.destroy_process_group()


def enter_host(arguments: argparse.Namespace) -> Host:
    """Starts this script again on each host, and returns only there."""
    if arguments.host is None:
        with tempfile.TemporaryDirectory() as folder, two_hosts() as prefixes:
            command = ["timeout", "900", sys.executable, *sys.argv, f"--folder={folder}"]
            hosts = [subprocess.Popen([*prefix, *command, f"--host={host}"]) for host, prefix in enumerate(prefixes)]
            sys.exit(any([host.wait() for host in hosts]))
    if arguments.megabits:
        limit = ["tbf", "rate", f"{arguments.megabits}mbit", "burst", "256kb", "latency", "400ms"]
        subprocess.run(["tc", "qdisc", "add", "dev", LINK, "root", *limit], check=True)
    return Host(arguments)


def bytes_sent() -> float:
    """Collective. By a host so far: the mean of the link's two directions, packets' headers and all."""
    dist.barrier()
    total = sum(int(Path("/sys/class/net", LINK, "statistics", name).read_text()) for name in ("tx_bytes", "rx_bytes"))
    dist.barrier()
    return total / 2
