"""What the examples need in order to run under torchrun or alone."""

import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor


def store_of_this_attempt(store: dist.Store, rank: int, ranks: int) -> dist.Store:
    """torchrun keeps its store when it restarts a job, and Gloo would dial the addresses of the ranks that died."""
    mine = uuid.uuid4().hex
    if rank == 0:
        store.set("attempt", mine)
        for peer in range(1, ranks):
            store.set(f"{store.get(f'{mine}/{peer}').decode()}/joins", mine)
        return dist.PrefixStore(mine, store)
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while not store.check([f"{mine}/joins"]):
        if time.monotonic() > deadline:
            raise SystemExit("Rank 0 did not start in time. Look for its error.")
        store.set(f"{store.get('attempt').decode()}/{rank}", mine)
        time.sleep(0.02)
    return dist.PrefixStore(store.get(f"{mine}/joins").decode(), store)


@contextmanager
def cpu_mesh() -> Iterator[DeviceMesh]:
    # Results repeat bit for bit only with the same number of threads, and torchrun sets it only for several ranks.
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        store, rank, ranks = next(dist.rendezvous("env://"))
        dist.init_process_group("gloo", store=store_of_this_attempt(store, rank, ranks), rank=rank, world_size=ranks)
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
