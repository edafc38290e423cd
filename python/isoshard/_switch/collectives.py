"""Notices a script's own collectives inside a micro-batch, which may couple it to those that run at the same time."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._torch.patching import around
from .clock import Clock
from .findings import Finding

# Their names differ between releases.
_METHODS = ("allreduce", "allgather", "_allgather_base", "all_gather_single")
_COUPLING = Finding(
    "the script gathers or adds up over the ranks between a forward and its backward, so its loss may use the other "
    "micro-batches that run at the same time",
    "Compute each loss from its own micro-batch, and add up what you log after the backward.",
    allow="collectives",
)

has_reduced = False  # Whether the script has called one since the last backward began.


def watch(clock: Clock) -> None:
    def note(run: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        global has_reduced
        unit, has_reduced = clock.unit_before_backward, True
        # A group for tensor parallelism has only this rank in common with the unit's.
        if unit is not None and len(_ranks_of(group) & _ranks_of(unit.groups[0].process_group)) > 1:
            clock.findings.add(_COUPLING)
        return run(group, *args, **kwargs)

    for name in _METHODS:
        if hasattr(dist.ProcessGroup, name):
            around(dist.ProcessGroup, name)(note)


def _ranks_of(group: dist.ProcessGroup | None) -> set[int]:
    return set(dist.get_process_group_ranks(group))
