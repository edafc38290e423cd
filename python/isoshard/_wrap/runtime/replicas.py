"""Keeps the copies of a replicated model alike, as DDP does."""

import itertools
from collections.abc import Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import in_functional_call
from ..parameters.subclasses import plain_parts
from .groups import Group
from .unit import Unit


def keep_in_step(units: Sequence[Unit], *, with_buffers: bool = True, source: int = 0) -> None:
    """Copies one rank's buffers to the other ranks, and with them any parameters that are new."""
    replicated = [unit for unit in units if unit.placing.is_replicated and not unit.is_fake]
    for engine, neighbours in itertools.groupby(replicated, key=lambda unit: unit.engine):
        tensors: dict[Tensor, None] = {}
        buffers: dict[Tensor, None] = {}
        for unit in neighbours:
            store = unit.groups[0].store
            store.notice_replacements()
            if store.has_new_values:
                unit.core.release()
                tensors |= dict.fromkeys(entry.stored for entry in store.entries)
                store.has_new_values = False
            if with_buffers and unit.broadcasts_buffers and unit.model.root.broadcasts_buffers:
                buffers |= dict.fromkeys(b for module in unit.buffer_holders for b in module.buffers(recurse=False))
        # In a functional call they may be the caller's.
        tensors |= {} if buffers and in_functional_call() else buffers
        if tensors:
            parts = [part for tensor in tensors if not isinstance(tensor, DTensor) for part in plain_parts(tensor)]
            engine.broadcast(f"the copying of rank {source}'s parameters and buffers", parts, source)


def require_same_gradients(by_group: dict[Group, list[int]]) -> None:
    """For a step on these places. Gradients from `no_sync` are each rank's own, unless the script has averaged them."""
    for group, places in by_group.items():
        if not group.store.placing.is_replicated or group.engine.ranks == 1:
            continue
        entries = [group.store.entries[place] for place in sorted({*group.core.kept_gradients()}.intersection(places))]
        own = [_C.fingerprint(entry.stored.grad) for entry in entries if entry.stored.grad is not None]
        purpose = "an optimizer's step on gradients from no_sync"
        if own and len(set(group.engine.share(purpose, str(own).encode()))) > 1:
            raise RuntimeError(
                f"isoshard: the gradients of '{group.store.label}' were made with synchronisation off and differ "
                "between ranks, so a step would leave the replicas different. Run the step's last backward outside "
                "no_sync. For local SGD, replicate the model on a mesh of the ranks that are to stay alike."
            )
