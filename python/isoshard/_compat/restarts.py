"""Follows the default process group, which a job may destroy and start again with its ranks renumbered."""

from collections.abc import Callable

import torch.distributed as dist
from torch import _C
from torch.distributed import distributed_c10d
from torch.distributed.tensor import DTensor, _redistribute

from .patching import around


def after_each_start(action: Callable[[], None]) -> None:
    """Runs it whenever a default process group has started, and at once if one has."""

    @around(distributed_c10d, "_update_default_pg")
    def _(update: Callable[[dist.ProcessGroup | None], None], pg: dist.ProcessGroup | None) -> None:
        update(pg)
        if pg is not None:
            action()

    if dist.is_initialized():
        action()


def forget_meshes() -> None:
    """Torch takes a new mesh for an equal old one, so its caches would give new tensors this process's old place."""
    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    # Older torch lacks these two.
    getattr(_C, "_clear_DTensor_sharding_propagator_cache", bool)()
    getattr(_redistribute, "clear_redistribute_planner_cache", bool)()
