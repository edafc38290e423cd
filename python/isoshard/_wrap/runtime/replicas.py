"""Keeps alike what several ranks each have a copy of: a replicated model, as DDP does, and a unit's unsharded parts."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import in_functional_call, local_of
from ..parameters.entries import Entry
from ..parameters.subclasses import holds_packed_bits, plain_parts
from .engines import share_json
from .groups import Group
from .unit import Unit


def keep_in_step(units: Sequence[Unit], *, with_buffers: bool = True, source: int = 0) -> None:
    """Copies one rank's buffers to the other ranks, and with them any parameters that are new."""
    replicated = [unit for unit in units if unit.placing.is_replicated and not unit.is_fake]
    for engine, neighbours in itertools.groupby(replicated, key=lambda unit: unit.engine):
        tensors: dict[Tensor, None] = {}
        buffers: dict[Tensor, None] = {}
        for unit in neighbours:
            for group in unit.groups:
                group.store.notice_replacements()
            if any(group.store.has_new_values for group in unit.groups):
                unit.core.release()
                tensors |= dict.fromkeys(entry.stored for entry in unit.entries)
                for group in unit.groups:
                    group.store.has_new_values = False
            if with_buffers and unit.broadcasts_buffers and unit.model.root.broadcasts_buffers:
                buffers |= dict.fromkeys(unit.shared_buffers())
        # In a functional call they may be the caller's.
        tensors |= {} if buffers and in_functional_call() else buffers
        if tensors:
            parts = [part for tensor in tensors if not isinstance(tensor, DTensor) for part in plain_parts(tensor)]
            engine.broadcast(f"the copying of rank {source}'s parameters and buffers", parts, source)


def require_same_gradients(by_group: dict[Group, list[int]]) -> None:
    """Call it before a step on these places. Gradients from `no_sync` differ, unless the script has averaged them."""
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


def require_same_unsharded_parts(units: Iterable[Unit]) -> None:
    """Collective, if the units have scalars or the scales of 4-bit weights, which each rank keeps for itself.

    Rows from ranks that built different models still make one model. These would give each rank its own.
    """
    by_engine: dict[_C.Engine, dict[str, list[int]]] = defaultdict(dict)
    for group in (group for unit in units for group in unit.groups if group.engine.ranks > 1):
        for entry in group.store.entries:
            if parts := _parts_of(entry, group.store.placing.is_replicated):
                name = f"'{entry.names[0]}' of '{group.store.label}'"
                by_engine[group.engine][name] = [_C.fingerprint(part.detach()) for part in parts if not part.is_meta]
    for engine, own in by_engine.items():
        first, *others = share_json(engine, "the comparison of scalars and scales", [*own.values()])
        for rank, other in enumerate(others, 1):
            if differing := [name for name, one, two in zip(own, first, other, strict=False) if one != two]:
                raise RuntimeError(
                    f"isoshard: {differing[0]} differs between rank 0 and rank {rank}, and each rank keeps its own "
                    "copy of a scalar or of a 4-bit weight's scales. Build the model with the same seed on every "
                    "rank, or load the same weights on all."
                )


def _parts_of(entry: Entry, is_replicated: bool) -> list[Tensor]:
    if holds_packed_bits(entry.stored):
        state = vars(entry.stored)["quant_state"]
        levels: list[Any] = [state, getattr(state, "state2", None)]
        return [level.absmax for level in levels if hasattr(level, "absmax")]
    # A replicated scalar gets rank 0's value.
    return [] if entry.stored.ndim or is_replicated else plain_parts(local_of(entry.stored))
