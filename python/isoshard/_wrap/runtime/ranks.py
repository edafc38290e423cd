"""Runs steps on all ranks together, so that a failure on one rank is an error on all."""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import is_destroyed
from .engines import group_of
from .model import named_units

Result = TypeVar("Result")


class KnownFault(RuntimeError):
    """An error that keeps its class on every rank, so that all can handle it alike."""


def start_task(step: Callable[[], Result]) -> Future[Result]:
    """Runs the step on a thread of its own. Unlike a pool's, that thread does not hold up the exit."""
    task: Future[Result] = Future()

    def run() -> None:
        try:
            task.set_result(step())
        except BaseException as error:
            task.set_exception(error)

    threading.Thread(target=run, name="isoshard", daemon=True).start()
    return task


class Ranks:
    def __init__(
        self, group: dist.ProcessGroup | None = None, engine: _C.Engine | None = None, purpose: str = ""
    ) -> None:
        """With no group, this process alone. An engine on the same ranks notices and names a lost one."""
        self._group, self._engine, self._purpose = group, engine, purpose
        self.rank = 0 if group is None else group.rank()
        self.count = 1 if group is None else group.size()

    @classmethod
    def holding(cls, model: nn.Module, purpose: str) -> "Ranks":
        """This process alone, if the model's process group is gone: a later one may number the ranks otherwise."""
        groups = [group for unit in named_units(model) for group in unit.groups]
        if not dist.is_initialized() or any(g.process_group and is_destroyed(g.process_group) for g in groups):
            return cls()
        meshes = [group.store.placing.mesh for group in groups]
        meshes += [parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)]
        widest = max(meshes, key=DeviceMesh.size, default=None)
        engine = next((group.engine for group in groups if group.store.placing.mesh is widest), None)
        return cls(dist.group.WORLD if widest is None else group_of(widest), engine, purpose)

    @property
    def in_job(self) -> list[int]:
        """Their numbers in the default process group."""
        if self._group is not None:
            return dist.get_process_group_ranks(self._group)
        return [dist.get_rank() if dist.is_initialized() else 0]

    @property
    def are_whole_job(self) -> bool:
        return not dist.is_initialized() or self.count == dist.get_world_size()

    @property
    def have_parted(self) -> bool:
        return self._group is not None and is_destroyed(self._group)

    def each(self, step: Callable[[], Result]) -> list[Result]:
        """Every rank's result."""
        failure: Exception | None = None
        try:
            outcome: tuple[Any, str | None] = (step(), None)
        except Exception as error:
            kind = type(error) if isinstance(error, KnownFault) else RuntimeError
            failure, outcome = error, (kind, str(error) or repr(error))
        outcomes = self._share(outcome)
        for rank, (kind, message) in enumerate(outcomes):
            if message is not None:
                where = f" (seen on rank {rank})" if rank else ""
                raise kind(f"isoshard: {message.removeprefix('isoshard: ')}{where}") from failure
        return [result for result, _ in outcomes]

    def wait_for(self, task: Future[Any]) -> list[Any]:
        """As `each`, for steps that may take longer than a rank would wait for another."""
        while True:
            results = self.each(lambda: [task.result()] if wait([task], 1).done else [])
            if all(results):
                return [result for (result,) in results]

    def first(self, step: Callable[[], Result]) -> Result:
        """Runs `step` on rank 0, and gives every rank its result."""
        return self.each(step if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def _share(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self._group is not None and self._engine is not None:
            return list(map(pickle.loads, self._engine.share(self._purpose, pickle.dumps(value))))
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values
