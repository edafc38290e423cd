"""Starts a benchmark's process on a GPU, or on the tests' simulated accelerator."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

SIMULATED = "simulated"


def load_simulator() -> ModuleType:
    sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
    simulator = importlib.import_module("simulator")
    simulator.load()
    return simulator


def take(device: str) -> None:
    """Tensors are then made on it. Ranks share GPUs if there are too few."""
    if device == "cpu":
        return
    if device == SIMULATED:
        load_simulator()
    torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    torch.set_default_device(device)


def join_launched_ranks(device: str) -> None:
    """The world is bound to this rank's device, as Lightning binds it."""
    if device == "cpu":
        return dist.init_process_group("gloo")
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.accelerator.device_count():
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    own = torch.device(device, torch.accelerator.current_device_index())
    dist.init_process_group("nccl" if device == "cuda" else f"{device}:gloo", device_id=own)


def join_fake_ranks(device: str, ranks: int) -> None:
    """This process is rank 0 of torch's fake back end, whose collectives move nothing."""
    if device not in (served := dist.Backend.backend_capability["fake"]):
        served.append(device)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
