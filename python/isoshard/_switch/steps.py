"""Tells the clock of backwards and updates, and stops a run before an update that could differ."""

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import _C
from .._torch.internals import in_backward
from .._torch.patching import around, require_called
from .._wrap.parameters.stand_ins import stored_for
from .._wrap.runtime.clearing import has_closure, parameters_of
from .._wrap.runtime.model import unit_holding
from .._wrap.runtime.unit import Unit
from . import auditing, collectives, fp16, scaling, shard_sums, step_size
from .between_backwards import BetweenBackwards
from .clock import Clock
from .findings import Finding, stop_for
from .unmarked import fingerprints_of

_PENALTY = Finding(
    "a micro-batch's loss has a penalty on a sharded parameter",
    "Give it one backward of its own after the step's last micro-batch, or compute it in the forward.",
)
_SCHEDULE_IN_A_STEP = Finding(
    "a scheduler steps between two micro-batches of a step, so it moves faster on fewer ranks",
    "Step it only when the optimizer steps. On Accelerate, that is when accelerator.sync_gradients is true.",
    allow="schedule",
)
_WRAP_IT = "Wrap its module with isoshard.fully_shard or isoshard.replicate."


@dataclass
class _Trainees:
    """What one optimizer trains."""

    outline: list[int]
    roots: "weakref.WeakSet[Unit]"
    is_audited: bool = False


class _Steps:
    def __init__(self, clock: Clock, checks_of_patches: list[Callable[[], None]]) -> None:
        self._clock, self._checks_of_patches = clock, checks_of_patches
        self._trainees = weakref.WeakKeyDictionary[Optimizer, _Trainees]()
        self._stepped_in_backward: Optimizer | None = None
        self._between = BetweenBackwards(clock)
        self._fp16 = fp16.watch(clock)

    def backward(
        self,
        run: Callable[..., None],
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        clock = self._clock
        if in_backward():
            return run(tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs)
        tensors = [tensors] if isinstance(tensors, Tensor | GradientEdge) else list(tensors)
        clock.before_backward(functools.cache(lambda: _is_apart_from_the_sum(tensors)))
        self._between.before_backward()
        clock.findings.add(*[_SCHEDULE_IN_A_STEP] * clock.step.has_scheduled)
        self._fp16.before_backward(tensors)
        # Looking at the graph takes time, so later steps do it only if a shard has been summed.
        if shard_sums.take_use() or clock.steps_seen == 0:
            has_penalty, has_forward = shard_sums.uses_of_shards(tensors)
            penalties = clock.count_penalties(has_penalty)
            # A penalty counts once for all ranks, so it has no place among the micro-batches.
            clock.findings.add(*[_PENALTY] * (has_penalty and (has_forward or penalties > 1)))
        self._stepped_in_backward, collectives.has_reduced = None, False
        with scaling.as_the_script_expects():
            run(tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs)
        clock.after_backward(keeps_graph=create_graph if retain_graph is None else retain_graph)
        self._between.after_backward()
        if (optimizer := self._stepped_in_backward) is not None:
            clock.check_step([])
            self.after_step(optimizer)

    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A closure runs the step's last micro-batch, so the checks follow it."""

        def checked(closure: Any) -> Any:
            @torch.compiler.disable
            def run() -> Any:
                loss = closure()
                self._check(optimizer)
                return loss

            return run if callable(closure) else closure

        if has_closure(args, kwargs):
            return (args[0], *map(checked, args[1:])), {name: checked(value) for name, value in kwargs.items()}
        self._check(optimizer)
        return None

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        if in_backward() or torch.compiler.is_compiling() or not self._clock.has_gradients:
            return
        if (self._trainees.get(optimizer) or self._trainees_of(optimizer)).roots:
            if not self._clock.is_checked:  # An optimizer may not have called its closure.
                self._check(optimizer)
            self._clock.end_step(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        clock, trainees = self._clock, self._trainees_of(optimizer)
        if not (roots := [*trainees.roots]):
            return _check_unwrapped(optimizer, clock)
        if clock.loops.running is not None and clock.loops.running.count > 1:
            raise RuntimeError(
                "isoshard: an optimizer steps inside the loop over micro_batches, whose micro-batches run at the same "
                "time on several ranks. Step after the loop."
            )
        if in_backward():
            _require_synchronising(roots)
            self._stepped_in_backward = optimizer
        elif not clock.has_trained:
            # Torch takes a step with no backward to make an optimizer's state, before it loads one.
            if any(unit.core.stats().exchanges for root in roots for unit in root.model.units):
                require_called("torch", "autograd.backward")
            return
        if not trainees.is_audited:
            self._audit(optimizer, roots)
            trainees.is_audited = True
        stop_for(auditing.in_process(roots))  # These would make even one rank's bits vary.
        if not in_backward():
            rates = (group["lr"] for group in optimizer.param_groups if group.get("lr") is not None)
            clock.check_step([repr(float(rate)) for rate in rates if getattr(rate, "is_cpu", True)])
        clock.findings.require_none(clock.run.ranks)

    def _trainees_of(self, optimizer: Optimizer) -> _Trainees:
        """They are looked for again whenever the optimizer trains other parameters."""
        outline = [id(p) if p.requires_grad else 0 for p in parameters_of(optimizer)]
        known = self._trainees.get(optimizer)
        if known is None or known.outline != outline or not known.roots:
            units = filter(None, (unit_holding(stored_for(parameter)) for parameter in parameters_of(optimizer)))
            known = self._trainees[optimizer] = _Trainees(outline, weakref.WeakSet(unit.model.root for unit in units))
        return known

    def _audit(self, optimizer: Optimizer, roots: list[Unit]) -> None:
        for check in self._checks_of_patches:
            check()
        models = [root.modules[0] if len(root.modules) == 1 else nn.ModuleList(root.modules) for root in roots]
        findings = [*(each for model in models for each in auditing.in_model(model)), *auditing.in_optimizer(optimizer)]
        loose = next((p for p in parameters_of(optimizer) if p.requires_grad and not unit_holding(stored_for(p))), None)
        if loose is not None and not any("in no unit" in finding.cause for finding in findings):
            findings.append(Finding(f"the optimizer has a parameter of shape {list(loose.shape)} in no unit", _WRAP_IT))
        self._clock.findings.add(*(finding for finding in findings if finding.is_error))


def watch(clock: Clock, checks_of_patches: list[Callable[[], None]]) -> None:
    steps = _Steps(clock, checks_of_patches)
    around(torch.autograd, "backward", is_checked=True)(steps.backward)
    register_optimizer_step_pre_hook(torch.compiler.disable(steps.before_step))
    register_optimizer_step_post_hook(steps.after_step)

    @around(torch.amp.GradScaler, "step")
    def _(step: Callable[..., Any], scaler: object, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """A step whose update is skipped after an overflow has still ended."""
        result = step(scaler, optimizer, *args, **kwargs)
        steps.after_step(optimizer)
        return result

    @around(LRScheduler, "step")
    def _(step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        clock.step.has_scheduled |= clock.has_gradients
        step(*args, **kwargs)

    clock.after_step.append(functools.partial(_say_count, clock))


def _say_count(clock: Clock, _: Optimizer, count: int) -> None:
    if clock.steps_seen == 1 and not clock.run.is_in_a_trainer:
        step_size.announce(count, "as the script's loop runs them")


def _is_apart_from_the_sum(losses: list[Any]) -> bool:
    """Whether their backward reaches no unit, or only shards, as a penalty's does. That counts once for all ranks."""
    if not all(isinstance(loss, Tensor) for loss in losses):
        return False
    return shard_sums.uses_of_shards(losses) == (True, False) or not _C.reaches_a_unit(losses)


def _require_synchronising(roots: list[Unit]) -> None:
    if not all(unit.core.behaviour().sync_gradients for root in roots for unit in root.model.units):
        raise RuntimeError(
            "isoshard: an optimizer steps inside a backward that has synchronisation off. In reproducible mode every "
            "backward finishes its gradients, so it would step once for each. Step after the last backward instead."
        )


def _check_unwrapped(optimizer: Optimizer, clock: Clock) -> None:
    """Beside a wrapped model, such an optimizer may be searching for one micro-batch's inputs, or have all the data."""
    has_units = clock.run.engine is not None
    ranks = clock.run.ranks if has_units else dist.get_world_size() if dist.is_initialized() else 1
    gradients = [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]
    if not gradients:
        return
    if ranks == 1:
        return None if has_units or clock.findings.allows("unwrapped") else _say_that_nothing_is_wrapped(clock)
    if has_units and not clock.findings.allows("unwrapped"):
        # If the script has averaged the gradients itself, they are alike and still depend on the number of ranks.
        own = None if collectives.has_reduced else fingerprints_of(gradients)
        purpose = "the step of an optimizer with no unit (if one rank takes it alone, pass --allow unwrapped)"
        if len(set(clock.run.share(repr(own), purpose))) == 1 and own:
            return
    cause = "an optimizer trains parameters that are in no unit, so their gradients depend on the rank"
    clock.findings.add(Finding(cause, _WRAP_IT, allow="unwrapped" if has_units else None))
    clock.findings.require_none(ranks)


def _say_that_nothing_is_wrapped(clock: Clock) -> None:
    """Many scripts use DDP and its sampler only on several ranks. Their run on one is then no reference for those."""
    cause = "nothing is wrapped on this one rank, so its run is not the one that more ranks would make"
    finding = Finding(cause, "Wrap the model on one rank too, or start at least two.", allow="unwrapped")
    clock.findings.add(finding)
    # Under a launcher, the user expects a distributed run.
    stop_for([finding] if "WORLD_SIZE" in os.environ and not dist.is_initialized() else [])
    clock.findings.require_none(ranks=1)
