"""Knows which modules are stages of a `torch.distributed.pipelining` schedule, and makes split backwards work."""

import functools
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ... import _C
from ..._torch.internals import SHAPE_FINDING_METHODS, pipeline_stage_class, splits_backwards, stages_of
from ..._torch.patching import around, when_imported
from ..parameters.stand_ins import stored_for
from .engines import engine_for, engine_on
from .model import named_units
from .unit import unit_of

_schedules: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Those that have stepped.
_is_finding_shapes = ContextVar("a pipeline is finding its shapes", default=False)


def is_finding_shapes() -> bool:
    """Whether a schedule is running a micro-batch only to find its shapes."""
    return _is_finding_shapes.get()


def engine_for_stages(pp_mesh: DeviceMesh) -> _C.Engine:
    if not isinstance(pp_mesh, DeviceMesh) or pp_mesh.ndim != 1:
        raise ValueError(f"isoshard: pp_mesh is {pp_mesh!r}. Pass one dimension of a mesh, such as mesh['pp'].")
    return engine_for(pp_mesh)


def engine_across(parameters: Iterable[Tensor]) -> _C.Engine | None:
    """The engine among the stages, if these stored parameters are all that this rank trains in a pipeline."""
    given = set(parameters) if _schedules else set()
    for stages in map(stages_of, [*_schedules]):
        own = {stored_for(parameter) for stage in stages for parameter in stage.submod.parameters()}
        is_about_it = not given or not given.isdisjoint(own)
        if is_about_it and all(parameter in given for parameter in own if parameter.requires_grad):
            group: Any = stages[0].group or dist.group.WORLD
            return engine_on(group, torch.device(stages[0].device)) if group.size() > 1 else None
    return None


def lacks_last_stage(modules: list[nn.Module]) -> bool:
    """Whether they are stages of a pipeline that ends on another rank."""
    pipelines = (stages for stages in map(stages_of, [*_schedules]) if any(s.submod in modules for s in stages))
    return any(not any(stage.is_last for stage in stages) for stages in pipelines)


@functools.cache
def watch() -> None:
    when_imported("torch.distributed.pipelining.schedules", _adapt)


def _adapt(schedules: Any) -> None:
    for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        around(kind, "step")(_step)
        for name in SHAPE_FINDING_METHODS & vars(kind).keys():
            around(kind, name)(_find_shapes)
    around(pipeline_stage_class(), "backward_maybe_with_nosync")(_backward)


def _step(step: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> Any:
    _schedules.add(schedule)
    # Now, since a stage that raised later would leave the others waiting for it.
    for stage in stages_of(schedule) if splits_backwards(schedule) else ():
        _require_sharded(stage.submod)
    return step(schedule, *args, **kwargs)


def _find_shapes(initialize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _is_finding_shapes.set(True)
    try:
        return initialize(*args, **kwargs)
    finally:
        _is_finding_shapes.reset(token)


def _backward(backward: Callable[..., Any], stage: Any, backward_type: str, *args: Any, **kwargs: Any) -> Any:
    """The two halves of a split backward look for the gathered copies among the stage's parameters."""
    if backward_type != "full":
        _require_sharded(stage.submod)
        for unit in named_units(stage.submod):
            if not all(group.store.shows_gathered for group in unit.groups):
                unit.gather()
    return backward(stage, backward_type, *args, **kwargs)


def _require_sharded(module: nn.Module) -> None:
    units = named_units(module)
    if units and (unit_of(module) is None or any(unit.placing.is_replicated for unit in units)):
        raise NotImplementedError(
            "isoshard: a schedule that splits the backward needs fully_shard on each stage's own module, and no "
            "replicate. For whole parameters, shard on a mesh of shape (ranks, 1)."
        )
