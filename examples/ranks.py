"""What the examples need in order to run under torchrun or alone."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor


@contextmanager
def cpu_mesh() -> Iterator[DeviceMesh]:
    # Results repeat bit for bit only with the same number of threads, and torchrun sets it only for several ranks.
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (dist.get_world_size(),))
    dist.barrier()
    dist.destroy_process_group()


def is_first() -> bool:
    return dist.get_rank() == 0


def say(text: str) -> None:
    if is_first():
        print(text, flush=True)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights_hash(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(whole(tensor).flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
