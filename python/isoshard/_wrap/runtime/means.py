"""Refuses the default mean where parameters lie on meshes of different sizes.

The mean divides by the size of a parameter's own mesh. An expert gets the tokens of more ranks than that, so its
gradient comes out too large. Some trainers scale it back by hand, and nothing shows whether this one does.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._torch.internals import with_real_tensors
from .groups import Group
from .unit import Unit


class Suspect(NamedTuple):
    """Parameters whose gradients are divided by another number than the rest of the model's."""

    parameters: Mapping[str, Tensor]
    ranks: int  # Their divisor under the default mean: 1 for ignored parameters.
    group: Group  # The group that has them, or that ignores them.
    usual: Group  # A group on the model's largest mesh.


def suspects_in(units: Sequence[Unit]) -> list[Suspect]:
    usual, suspects = _widest(group for unit in units for group in unit.groups), []
    for unit in units:
        suspects += [_suspect(group, usual) for group in unit.groups if group.engine.ranks != usual.engine.ranks]
        if spread := {id(p) for p in unit.ignored_parameters if _is_spread_over(p, unit)}:
            named = {name: p for module in unit.modules for name, p in module.named_parameters() if id(p) in spread}
            suspects.append(Suspect(named, 1, unit.groups[0], usual))
    return suspects


def _widest(groups: Iterable[Group]) -> Group:
    return max(groups, key=lambda group: group.engine.ranks)


def _suspect(group: Group, usual: Group) -> Suspect:
    return Suspect({entry.names[0]: entry.stored for entry in group.store.entries}, group.engine.ranks, group, usual)


@with_real_tensors
def _is_spread_over(parameter: Tensor, unit: Unit) -> bool:
    """Whether ranks that have different batches each hold a different part of it."""
    if not isinstance(parameter, DTensor):
        return False
    mesh, own = parameter.device_mesh, set(unit.placing.mesh.mesh.flatten().tolist())
    cutting = (dim for dim, placement in enumerate(parameter.placements) if not placement.is_replicate())
    return any(len(own.intersection(dist.get_process_group_ranks(mesh.get_group(dim)))) > 1 for dim in cutting)


def require_clear(suspects: Iterable[Suspect]) -> list[Suspect]:
    """Returns those that are frozen, and so must be looked at again."""
    frozen = []
    for suspect in suspects:
        parameters, ranks, group, usual = suspect
        divisor = usual.core.behaviour().divide_factor or usual.engine.ranks
        if group.core.behaviour().divide_factor is not None or divisor == ranks:
            continue
        if (name := next((name for name, p in parameters.items() if p.requires_grad), None)) is None:
            frozen.append(suspect)
            continue
        if ranks == group.engine.ranks:
            fix = f"call set_gradient_divide_factor({divisor:g}) on that unit"
        else:
            fix = f"give them a fully_shard call of their own, and set_gradient_divide_factor({divisor:g}) on that"
        raise RuntimeError(
            f"isoshard: the gradient of '{name}' of '{group.store.label}' would be divided by {ranks}, the number of "
            f"ranks that share it, and those of '{usual.store.label}' by {divisor:g}. That is wrong for experts, which "
            f"get other ranks' tokens too. For experts, {fix}, and remove any scaling of their gradients by hand. If "
            "the gradients are right as they are, say so: call set_gradient_divide_factor on that unit with the size "
            "of its mesh."
        )
    return frozen


@functools.cache
def watch_optimizers(group_holding: Callable[[Tensor], Group | None]) -> None:
    """Checks units with no wrapped module around them. Only their optimizer shows that they are one model."""
    seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @torch.compiler.disable
    def check(optimizer: Optimizer, *_: Any) -> None:
        if optimizer in seen:
            return
        trained = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        if groups := [*filter(None, dict.fromkeys(map(group_holding, trained)))]:
            usual = _widest(groups)
            require_clear(_suspect(group, usual) for group in groups if group.engine.ranks != usual.engine.ranks)
            seen.add(optimizer)

    register_optimizer_step_pre_hook(check)
