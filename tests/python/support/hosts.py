"""Two hosts on one machine: network namespaces with one link between them, and none to anywhere else."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import torch.distributed as dist

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINK = "wire"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def name_hosts(ranks_per_host):
    """Hosts in name only, for engines that are made from now on. Their ranks really share memory and sockets."""
    os.environ["ISOSHARD_HOST"] = f"host {dist.get_rank() // ranks_per_host}"


def send_through_gloo():
    """For engines that are made from now on, which would send CPU tensors over sockets of their own."""
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP"


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


@contextmanager
def two_hosts():
    """Gives each host's prefix for a command."""
    names = [f"isoshard-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as cleanup:
        try:
            for name in names:
                _ip("netns", "add", name)
                cleanup.callback(_ip, "netns", "delete", name)
            _ip("link", "add", LINK, "netns", names[0], "type", "veth", "peer", "name", LINK, "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                _ip("-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name, "env", f"GLOO_SOCKET_IFNAME={LINK}"] for name in names]
