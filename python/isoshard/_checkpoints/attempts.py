"""Gives each attempt of a job a name that all its ranks know, with no collective.

torchrun keeps its store across restarts, and each of its agents counts them differently. So rank 0 draws a name as the
process group starts, and leaves it in the store.
"""

import contextlib
import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from .._torch.internals import SET_DEFAULT_GROUP, forget_meshes, job_store
from .._torch.patching import around
from .storage.locks import timeout_seconds

_KEY = "isoshard/attempt"

_own_start = ""  # Tells this rank from the one that had its number before a restart.


def current_name() -> str:
    deadline = time.monotonic() + timeout_seconds()
    while time.monotonic() < deadline:
        if name := _join():
            return name
        time.sleep(0.05)
    raise RuntimeError("isoshard: the job has restarted, and rank 0 has not said so. Import isoshard on every rank.")


def _join() -> str | None:
    """`None` until rank 0 has replaced an earlier attempt's name. With none there yet, any rank may draw it."""
    store = job_store()
    name = store.compare_set(_KEY, "", _own_start).decode()
    first_to_join = store.compare_set(f"{_KEY}/{name}/{dist.get_rank()}", "", _own_start).decode()
    if first_to_join == _own_start:
        return name
    if dist.get_rank() > 0:
        return None
    store.set(_KEY, _own_start)
    return _join()


def _begin() -> None:
    global _own_start
    _own_start = secrets.token_hex(6)
    forget_meshes()
    # Some stores, such as MPI's and etcd's, cannot compare and set. Only a save of a pipeline's stages needs that.
    with contextlib.suppress(RuntimeError, ValueError):
        if dist.get_rank() == 0 and dist.get_world_size() > 1 and dist.get_backend() != "fake":
            _join()


@around(*SET_DEFAULT_GROUP)
def _(set_group: Callable[[dist.ProcessGroup | None], None], pg: dist.ProcessGroup | None) -> None:
    """A job may destroy its process group, and start another with its ranks renumbered."""
    set_group(pg)
    if pg is not None:
        _begin()


if dist.is_initialized():
    _begin()
