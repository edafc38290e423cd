"""Runs the steps of a save or a load together, so that a failure on one rank is an error on all."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._engines import group_of
from .._model import named_units

Result = TypeVar("Result")


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        """With no group, this process alone."""
        self.group = group
        self.rank = 0 if self.group is None else self.group.rank()
        self.count = 1 if self.group is None else self.group.size()

    @classmethod
    def holding(cls, model: nn.Module) -> "Ranks":
        if not dist.is_initialized():
            return cls()
        meshes = [unit.store.placing.mesh for unit in named_units(model)]
        meshes += [parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)]
        return cls(group_of(max(meshes, key=DeviceMesh.size)) if meshes else dist.group.WORLD)

    def each(self, step: Callable[[], Result]) -> list[Result]:
        """Every rank's result."""
        failure: Exception | None = None
        try:
            outcome: tuple[Any, str | None] = (step(), None)
        except Exception as error:
            failure, outcome = error, (None, str(error) or repr(error))
        outcomes = [outcome] * self.count
        if self.group is not None:
            dist.all_gather_object(outcomes, outcome, self.group)
        for rank, (_, message) in enumerate(outcomes):
            if message is not None:
                raise RuntimeError(self._blame(rank, message)) from failure
        return [result for result, _ in outcomes]

    def first(self, step: Callable[[], Result]) -> Result:
        """Runs `step` on rank 0, and gives every rank its result."""
        return self.each(step if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def run_dcp(self, function: Callable[..., Any], state: dict[str, Any], **options: Any) -> None:
        """`CheckpointException` is not an `Exception`, so a caller's handler would miss it."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                function(state, process_group=self.group, no_dist=self.group is None, **options)
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            # Torch's writer reports a full disk as a failed check, with the real error behind it.
            reason = cause.__context__ if isinstance(cause.__context__, OSError) else cause
            raise RuntimeError(self._blame(rank, f"{type(reason).__name__}: {reason}")) from error

    def _blame(self, rank: int, message: str) -> str:
        where = f" (seen on rank {rank})" if rank else ""
        return f"isoshard: {message.removeprefix('isoshard: ')}{where}"
