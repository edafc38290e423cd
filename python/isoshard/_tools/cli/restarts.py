"""Lets a script start its process group again when torchrun restarts it."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ... import _C
from ..._checkpoints import snapshots
from ..._torch.patching import around

Meeting = tuple[dist.Store, int, int]


def give_each_attempt_its_own_keys() -> None:
    """torchrun keeps its store across restarts, and Gloo or NCCL would dial the addresses of the ranks that died."""

    @around(dist.distributed_c10d, "rendezvous")
    def _(meet: Callable[..., Iterator[Meeting]], url: str, *args: Any, **options: Any) -> Iterator[Meeting]:
        if "TORCHELASTIC_RUN_ID" in os.environ and (timeout := _C.settings_from_environment()["timeout"]):
            options["timeout"] = timeout  # A host may be lost before the ranks have met.
        store, rank, ranks = next(meet(url, *args, **options))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            store = dist.PrefixStore(_C.name_of_this_attempt(store, rank, ranks), store)
        snapshots.connect(store, rank, ranks)
        yield store, rank, ranks
