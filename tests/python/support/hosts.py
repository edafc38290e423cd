"""Hosts on one machine: network namespaces with links between them, and none to anywhere else."""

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


def _add_namespace(name, cleanup):
    _ip("netns", "add", name)
    cleanup.callback(_ip, "netns", "delete", name)


@contextmanager
def _skipping_if_forbidden():
    try:
        yield
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}")


def _prefix_for(name, address):
    _ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
    for link in ("lo", LINK):
        _ip("-n", name, "link", "set", link, "up")
    return ["ip", "netns", "exec", name, "env", f"GLOO_SOCKET_IFNAME={LINK}"]


@contextmanager
def two_hosts():
    """Gives each host's prefix for a command."""
    names = [f"isoshard-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as cleanup:
        with _skipping_if_forbidden():
            for name in names:
                _add_namespace(name, cleanup)
            _ip("link", "add", LINK, "netns", names[0], "type", "veth", "peer", "name", LINK, "netns", names[1])
        yield [_prefix_for(name, address) for name, address in zip(names, ADDRESSES, strict=True)]


@contextmanager
def hosts_on_a_bridge(count):
    """Gives each host's prefix, and a function that plugs a host in or out. Host n is 10.77.0.(n+1)."""
    *names, bridge = [f"isoshard-{os.getpid()}-{index}" for index in range(count + 1)]

    def plug(index, is_in):
        _ip("-n", bridge, "link", "set", f"port{index}", *(["master", "bridge", "up"] if is_in else ["nomaster"]))

    with ExitStack() as cleanup:
        with _skipping_if_forbidden():
            _add_namespace(bridge, cleanup)
            _ip("-n", bridge, "link", "add", "name", "bridge", "up", "type", "bridge")
            for index, name in enumerate(names):
                _add_namespace(name, cleanup)
                _ip("link", "add", LINK, "netns", name, "type", "veth", "peer", "name", f"port{index}", "netns", bridge)
                plug(index, True)
        yield [_prefix_for(name, f"10.77.0.{index + 1}") for index, name in enumerate(names)], plug
