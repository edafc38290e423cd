"""Tells the clock of backwards and optimizer steps, and audits the run at its first."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import _C
from .._torch.internals import in_backward
from .._torch.patching import around, require_called
from .._wrap.parameters.stand_ins import stored_for
from .._wrap.runtime.clearing import has_closure, parameters_of
from .._wrap.runtime.model import live_units, unit_holding
from . import scaling, shard_sums
from .auditing import Finding, audit, in_optimizer
from .clock import Clock


def watch(clock: Clock, checks_of_patches: list[Callable[[], None]]) -> None:
    audited: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @around(torch.autograd, "backward", is_checked=True)
    def _(
        backward: Callable[..., None],
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if in_backward():
            return backward(tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs)
        tensors = [tensors] if isinstance(tensors, Tensor | GradientEdge) else list(tensors)
        clock.before_backward(lambda: _is_apart_from_the_sum(tensors))
        if clock.steps_seen == 0:
            clock.observations.note_backward(*shard_sums.uses_of_shards(tensors))
        with scaling.as_the_script_expects():
            backward(tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs)
        clock.after_backward(keeps_graph=create_graph if retain_graph is None else retain_graph)

    def require_reproducible(optimizer: Optimizer) -> None:
        for check in checks_of_patches if clock.has_trained else ():
            check()
        _require_reproducible(optimizer, clock)

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if clock.loop is not None and clock.loop.count > 1 and _trains_a_unit(optimizer):
            raise RuntimeError(
                "isoshard: an optimizer steps inside the loop over micro_batches, whose micro-batches run at the same "
                "time on several ranks. Step after the loop."
            )
        if not clock.has_trained and not in_backward() and _has_exchanged(optimizer):
            require_called("torch", "autograd.backward")
        # Torch takes a step with no backward to make an optimizer's state, before it loads one.
        if (
            optimizer in audited
            or in_backward()
            or not (clock.has_trained or has_closure(args, kwargs) or not live_units)
        ):
            return
        require_reproducible(optimizer)
        if not has_closure(args, kwargs):
            audited.add(optimizer)

    def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_backward() or torch.compiler.is_compiling() or not clock.has_gradients or not _trains_a_unit(optimizer):
            return
        clock.end_step()
        if optimizer not in audited or clock.steps_seen == 1:  # For what its closure, or the last micro-batch, showed.
            require_reproducible(optimizer)
            audited.add(optimizer)

    register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
    register_optimizer_step_post_hook(after_step)


def _trains_a_unit(optimizer: Optimizer) -> bool:
    return any(unit_holding(stored_for(p)) is not None for p in parameters_of(optimizer))


def _is_apart_from_the_sum(losses: list[Any]) -> bool:
    """Whether their backward reaches no unit, or only shards, as a penalty's does. That counts once for all ranks."""
    if not all(isinstance(loss, Tensor) for loss in losses):
        return False
    return shard_sums.uses_of_shards(losses) == (True, False) or not _C.reaches_a_unit(losses)


def _has_exchanged(optimizer: Optimizer) -> bool:
    units = {unit_holding(stored_for(p)) for p in parameters_of(optimizer)}
    return any(unit is not None and unit.core.stats().exchanges for unit in units)


def _require_reproducible(optimizer: Optimizer, clock: Clock) -> None:
    trained = [stored_for(p) for p in parameters_of(optimizer) if p.requires_grad]
    roots = dict.fromkeys(unit.model.root for unit in map(unit_holding, trained) if unit is not None)
    loose = [parameter for parameter in trained if unit_holding(parameter) is None]
    if not roots and not any(isinstance(parameter, DTensor) for parameter in loose):
        if not live_units and dist.is_initialized() and dist.get_world_size() > 1:
            _warn_of_no_unit()
        return
    clock.observations.compare_buffers(for_last_time=clock.steps_seen > 0)
    models = [root.modules[0] if len(root.modules) == 1 else nn.ModuleList(root.modules) for root in roots]
    findings = [finding for model in models for finding in audit(model)] + list(in_optimizer(optimizer))
    if loose and not any("in no unit" in finding.cause for finding in findings):
        cause = f"the optimizer has a parameter of shape {list(loose[0].shape)} that is in none of isoshard's units"
        findings.append(Finding(cause, "Wrap its module with isoshard.fully_shard or isoshard.replicate."))
    if errors := [f"\n- {each.cause}. {each.fix}" for each in dict.fromkeys(findings) if each.is_error]:
        raise RuntimeError(
            f"isoshard: in reproducible mode, this run's bits would depend on the ranks:{''.join(errors)}"
        )


@functools.cache
def _warn_of_no_unit() -> None:
    warnings.warn(
        "isoshard: reproducible mode is on, and an optimizer is training a model that isoshard has not wrapped. Wrap "
        "it with fully_shard or replicate.",
        stacklevel=5,
    )
