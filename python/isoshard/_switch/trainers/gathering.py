"""Makes Accelerate's gathers give what they give in one process.

Inside a trainer's micro-batch, they see a world of one rank. Between micro-batches, they join the ranks' values in the
order of their batches, although the last batch may be short and some ranks may have had a filler.

A rank here is a data-parallel one. Under tensor or context parallelism it is several processes, its peers.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from ..._torch.patching import around

# The last of these says how many ranks count in a gather. It is None where all count, and have the same shapes.
_waves: list[list[Callable[[], int] | None]] = []
_ranks: int | None = None  # Their true number, in a world of one.
_on_gather: Callable[[], None] | None = None


@contextmanager
def counting(count_ranks: Callable[[], int] | None) -> Iterator[None]:
    _waves.append(entry := [count_ranks])
    try:
        yield
    finally:  # A loop that was left early may end after a later one has begun.
        _waves[:] = [each for each in _waves if each is not entry]


@contextmanager
def alone(on_gather: Callable[[], None] | None = None) -> Iterator[None]:
    module, this = sys.modules["accelerate.state"], sys.modules[__name__]
    with ExitStack() as undoing:
        undoing.enter_context(patch.multiple(this, _ranks=place()[1], _on_gather=on_gather))
        for state in (module.AcceleratorState(), module.PartialState()):
            undoing.enter_context(patch.object(state, "num_processes", count_peers()))
        yield


def place() -> tuple[int, int]:
    """The rank and the number of ranks, whatever Accelerate is being told."""
    ranks = _ranks or sys.modules["accelerate.state"].PartialState().num_processes // count_peers()
    return dist.get_rank() // count_peers() if ranks > 1 else 0, ranks


def count_peers(kind: str = "non_data_parallel") -> int:
    """The processes that have the same batch. `kind` may be "tp", or "cp" for those that each run a part of it."""
    # Making an AcceleratorState would reset its number of processes.
    config = sys.modules["accelerate.state"].AcceleratorState._shared_state.get("parallelism_config")
    return getattr(config, f"{kind}_size") if config is not None else 1


def adapt(accelerator: type, operations: Any) -> None:
    def is_alone() -> bool:
        if _on_gather is not None:
            _on_gather()
        return _ranks is not None

    def counted() -> int | None:
        if _waves and _waves[-1][0]:
            return _waves[-1][0]()
        return place()[1] if _waves and count_peers() > 1 else None

    @around(operations, "_gpu_gather")
    def _(gather: Callable[[Any], Any], data: Any) -> Any:
        if is_alone():
            return operations.recursively_apply(_from_each_peer, data, error_on_other_type=True)
        if (count := counted()) is None:
            return gather(data)
        return operations.recursively_apply(lambda own: _join(gather, own, count), data, error_on_other_type=True)

    @around(operations, "_gpu_gather_object")
    def _(gather: Callable[[Any], list[Any]], objects: Any) -> list[Any]:
        if is_alone():
            return list(objects) * count_peers()
        count = counted()
        return gather(objects) if count is None else [*chain(*_without_copies(gather([objects]), count))]

    @around(accelerator, "gather_for_metrics")
    def _(gather: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        """It would cut one rank's values by what the last wave holds."""
        loader = self.gradient_state.active_dataloader
        with ExitStack() as undoing:
            if _ranks is not None and loader is not None:
                undoing.enter_context(patch.object(loader, "remainder", 0))
            return gather(self, *args, **kwargs)

    @around(accelerator, "reduce")
    def _(reduce: Callable[..., Any], self: Any, tensor: Any, reduction: str = "sum", *args: Any, **kwargs: Any) -> Any:
        if not is_alone():
            return reduce(self, tensor, reduction, *args, **kwargs)
        return operations.recursively_apply(lambda own: own * (count_peers() if reduction == "sum" else 1), tensor)


def _without_copies(by_process: list[Any], ranks: int) -> list[Any]:
    return by_process[:: count_peers("tp")][: ranks * count_peers("cp")]


def _from_each_peer(own: Tensor) -> Tensor:
    return torch.cat([torch.atleast_1d(own)] * count_peers())


def _join(gather: Callable[[Tensor], Tensor], own: Tensor, count: int) -> Tensor:
    own = torch.atleast_1d(own)
    lengths = gather(torch.tensor([len(own)], device=own.device)).tolist()
    padded = torch.cat([own, own.new_zeros(max(lengths) - len(own), *own.shape[1:])])
    pieces = gather(padded).unflatten(0, (len(lengths), max(lengths)))
    return torch.cat(_without_copies([piece[:length] for piece, length in zip(pieces, lengths, strict=True)], count))
