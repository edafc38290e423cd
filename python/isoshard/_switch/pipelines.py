"""Gives each micro-batch of a `torch.distributed.pipelining` schedule its own seed, and its own place in the sum.

A schedule interleaves micro-batches, and may finish them in any order. So what each adds to a stage's gradients is held
on the rank, and is exchanged once it and all earlier ones are whole.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._torch.internals import count_micro_batches, pipeline_stage_class, stages_of
from .._torch.patching import around, require_called, when_imported
from .._training.dealer import Dealer
from .._wrap.runtime.handles import ReductionHandle
from .._wrap.runtime.model import named_units
from .._wrap.runtime.unit import Unit
from .clock import Clock

_NO_WAVE = -1  # For the run in which a schedule finds its shapes.


@dataclass
class _Stage:
    units: list[Unit]
    first_wave: int
    exchanged: int = 0
    whole: set[int] = field(default_factory=set)
    reductions: list[ReductionHandle] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.dealer = Dealer(self.units)

    def finish(self, chunk: int, chunks: int) -> None:
        self.whole.add(chunk)
        self.dealer.hold(None)
        if self.exchanged not in self.whole:
            return
        while self.exchanged in self.whole:
            self.dealer.submit(self.first_wave + self.exchanged)
            self.exchanged += 1
        reductions = [ReductionHandle(unit) for unit in dict.fromkeys(unit.model.root for unit in self.units)]
        self.reductions += reductions
        # The schedule may scale `.grad` next.
        for reduction in self.reductions if self.exchanged == chunks else ():
            reduction.wait()


def watch(clock: Clock) -> Callable[[], None]:
    """Returns a check that a pipeline, if one has trained, has gone through these patches."""
    running: dict[Any, _Stage] = {}
    made: weakref.WeakSet[Any] = weakref.WeakSet()

    def make_stage(make: Callable[..., None], stage: Any, *args: Any, **kwargs: Any) -> None:
        make(stage, *args, **kwargs)
        made.add(stage)

    def require_adapted() -> None:
        if any(stage.has_backward for stage in made):
            require_called("torch", "_PipelineStageBase.forward_one_chunk", "_PipelineStageBase.backward_one_chunk")

    def step(run: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> Any:
        stages, chunks = stages_of(schedule), count_micro_batches(schedule)
        with clock.pipelined(chunks) as count_waves:
            try:
                for stage in stages:
                    running[stage] = _Stage(list(named_units(stage.submod)), clock.next_wave)
                    running[stage].dealer.hold(_NO_WAVE)
                return run(schedule, *args, **kwargs)
            finally:
                ended = [running.pop(stage) for stage in stages if stage in running]
                for each in ended:
                    each.dealer.hold(None)
                count_waves(max((each.exchanged for each in ended), default=0))

    def begin(stage: Any, chunk: int, purpose: str) -> _Stage | None:
        if (state := running.get(stage)) is None and stage.has_backward and named_units(stage.submod):
            raise RuntimeError(
                "isoshard: a pipeline's stage runs outside the step of a schedule that reproducible mode adapts, so "
                "its bits would depend on the ranks. Derive the schedule from PipelineScheduleSingle or Multi."
            )
        if state is not None:
            state.dealer.hold(state.first_wave + chunk)
            clock.seed_wave(state.first_wave + chunk, purpose, stage.stage_index)
        return state

    def forward(run: Callable[..., Any], stage: Any, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        begin(stage, fwd_chunk_id, "forward")  # It lasts through the loss, which may run backwards of its own.
        return run(stage, fwd_chunk_id, *args, **kwargs)

    def backward(
        run: Callable[..., Any],
        stage: Any,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        **kwargs: Any,
    ) -> None:
        state = begin(stage, bwd_chunk_id, "backward")
        run(stage, bwd_chunk_id, loss, full_backward, **kwargs)
        if state is not None and full_backward and stage.has_backward:
            state.finish(bwd_chunk_id, stage.chunks)

    def backward_weight(run: Callable[..., Any], stage: Any, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        state = begin(stage, bwd_chunk_id, "backward")
        run(stage, bwd_chunk_id, *args, **kwargs)
        if state is not None and stage.has_backward:
            state.finish(bwd_chunk_id, stage.chunks)

    def adapt(schedules: Any) -> None:
        around(schedules.PipelineScheduleSingle, "step")(step)
        around(schedules.PipelineScheduleMulti, "step")(step)
        around(pipeline_stage_class(), "__init__")(make_stage)
        around(pipeline_stage_class(), "forward_one_chunk", is_checked=True)(forward)
        around(pipeline_stage_class(), "backward_one_chunk", is_checked=True)(backward)
        around(pipeline_stage_class(), "backward_weight_one_chunk")(backward_weight)

    when_imported("torch.distributed.pipelining.schedules", adapt)
    return require_adapted
