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


def take_device() -> tuple[str, str]:
    """This rank's kind of device, and a back end for it. Ranks share GPUs if there are too few."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "cpu", "gloo"
    count = torch.accelerator.device_count()
    torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % count)
    torch.use_deterministic_algorithms(True)
    usual = dist.Backend.default_device_backend_map.get(accelerator.type, "gloo")
    is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count  # NCCL refuses that.
    return accelerator.type, f"cpu:gloo,{accelerator.type}:{'gloo' if is_shared else usual}"


@contextmanager
def world_mesh() -> Iterator[DeviceMesh]:
    """All ranks, on GPUs if there is one. Set CUDA_VISIBLE_DEVICES to nothing to stay on the CPU."""
    device_type, backend = take_device()
    # Results repeat bit for bit only with the same number of threads, and torchrun sets it only for several ranks.
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device_type, (dist.get_world_size(),))
    dist.barrier()
    dist.destroy_process_group()


def is_first() -> bool:
    return dist.get_rank() == 0


def say(text: str) -> None:
    if is_first():
        print(text, flush=True)


def whole(tensor: Tensor) -> Tensor:
    """For tensors that are cut by rows. `full_tensor` can crash on GPUs over Gloo."""
    if not isinstance(tensor, DTensor):
        return tensor
    shards = [torch.empty(0)] * dist.get_world_size()
    dist.all_gather_object(shards, tensor.to_local().detach().cpu())
    return torch.cat(shards).to(tensor.device)


def weights_hash(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(whole(tensor).cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
