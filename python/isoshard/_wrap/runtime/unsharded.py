"""Compares the parts of a unit that each rank keeps for itself: scalars, and the scales of 4-bit weights.

Rows from ranks that built different models still make one model. These would give each rank its own.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ... import _C
from ..._torch.internals import local_of
from ..parameters.entries import Entry
from ..parameters.subclasses import holds_packed_bits, plain_parts
from .unit import Unit


def require_same(units: Iterable[Unit]) -> None:
    """Collective, if the units have such parts."""
    by_engine: dict[_C.Engine, dict[str, list[int]]] = defaultdict(dict)
    for group in (group for unit in units for group in unit.groups if group.engine.ranks > 1):
        for entry in group.store.entries:
            if parts := _parts_of(entry, group.store.placing.is_replicated):
                name = f"'{entry.names[0]}' of '{group.store.label}'"
                by_engine[group.engine][name] = [_C.fingerprint(part.detach()) for part in parts if not part.is_meta]
    for engine, own in by_engine.items():
        message = json.dumps([*own.values()]).encode()
        first, *others = map(json.loads, engine.share("the comparison of scalars and scales", message))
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
