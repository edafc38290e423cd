"""Makes `zero_grad` and an optimizer's step mean what they do in plain PyTorch.

Torch goes by `.grad`, and cannot see a shard behind its gathered copy, or the gradients that a sharded unit keeps while
synchronisation is off. Clearing a `.grad` that is `None` leaves no trace, and torch has no hook for it. So the calls
that clear are wrapped, and do for other parameters exactly what they did.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import _C
from ..._torch.internals import adapt_backwards
from ..._torch.patching import around
from ..parameters.stand_ins import resolved, stored_for, swap_in_stored_parameters
from . import kept_gradients, replicas
from .groups import Group
from .handles import finish_reductions
from .model import group_holding, live_groups, live_units, unit_holding
from .reduction_tree import fan_in_of
from .unit import Unit

steps_taken = 0  # By all optimizers of this process.
_has_accelerator = False  # Whether any unit has been wrapped on one.


def watch(unit: Unit) -> None:
    global _has_accelerator
    _has_accelerator |= unit.device.type != "cpu"
    _install()


@functools.cache
def _install() -> None:
    around(nn.Module, "zero_grad")(_zero_grad)
    around(Optimizer, "zero_grad")(_zero_grad)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    adapt_backwards(resolved, _needs_calling_thread)


def _zero_grad(zero_grad: Callable[..., None], owner: nn.Module | Optimizer, set_to_none: bool = True) -> None:
    _finish_reductions()
    zero_grad(owner, set_to_none)
    if _any_group_hides(set_to_none):
        _clear(owner.parameters() if isinstance(owner, nn.Module) else parameters_of(owner), set_to_none)


def _needs_calling_thread(outputs: Sequence[Any]) -> bool:
    """Other backwards keep autograd's device threads.

    Such a thread reports a failure before it lets go of the backward, so the caller could reach `zero_grad` while the
    modules still show their gathered parameters. Ctrl-C would not reach it either.
    """
    # A `GradientEdge` has no tensor to start the search from.
    return _has_accelerator and (not all(isinstance(each, Tensor) for each in outputs) or _C.reaches_a_unit(outputs))


def note_synchronisation(unit: Unit) -> None:
    """Call it after switching it."""
    for group in unit.groups:
        if not unit.placing.is_replicated:
            kept_gradients.watch(group, can_show_zeros=not unit.core.is_reproducible and not fan_in_of(unit))


def _finish_reductions() -> None:
    if not torch.compiler.is_compiling():
        finish_reductions()
        kept_gradients.end_idle_watches()


def _any_group_hides(set_to_none: bool) -> bool:
    return not torch.compiler.is_compiling() and any(_hides_any(group, set_to_none) for group in live_groups())


def _hides_any(group: Group, set_to_none: bool) -> bool:
    """The engine also wants to hear of a replica's zeros, which spares it a look at them."""
    store = group.store
    return (
        store.shows_gathered or (store.placing.is_replicated and not set_to_none) or bool(group.core.kept_gradients())
    )


def parameters_of(optimizer: Optimizer) -> Iterable[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _places_by_group(parameters: Iterable[Tensor]) -> dict[Group, list[int]]:
    places = defaultdict(list)
    group = None
    for stored in map(stored_for, parameters):
        # Neighbours are nearly always in one group.
        if group is None or id(stored) not in group.store.places:
            group = group_holding(stored)
        if group is not None:
            places[group].append(group.store.places[id(stored)])
    return places


def _clear(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Finishes a `zero_grad` that has seen these, some of which may be stand-ins."""
    parameters = list(parameters)
    for parameter in parameters:
        if (stored := stored_for(parameter)) is not parameter and stored.grad is not None:
            stored.grad = None if set_to_none else stored.grad.detach().zero_()
    for group, places in _places_by_group(parameters).items():
        if _hides_any(group, set_to_none):
            group.core.note_cleared_gradients(places)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    swap_in_stored_parameters(optimizer)
    _require_not_opened(optimizer)
    _finish_reductions()
    _note_step(optimizer, has_ended=False)
    if not _any_group_hides(set_to_none=True):
        return
    by_group = _places_by_group(parameters_of(optimizer))
    # A copy that stayed gathered is about to be out of date.
    for group in by_group:
        if group.store.shows_gathered:
            group.core.release()
    if not has_closure(args, kwargs):
        _require_exchanged(by_group)


def _note_step(optimizer: Optimizer, *, has_ended: bool) -> None:
    if torch.compiler.is_compiling():
        return
    if any(group.store.placing.is_replicated or group.store.placing.replicas > 1 for group in live_groups()):
        for group in _places_by_group(parameters_of(optimizer)):
            group.core.note_step(has_ended)


def _require_not_opened(optimizer: Optimizer) -> None:
    if torch.compiler.is_compiling() or not any(unit.model.run_opened for unit in [*live_units.values()]):
        return
    if any(unit and unit.model.run_opened for unit in map(unit_holding, parameters_of(optimizer))):
        raise RuntimeError("isoshard: an optimizer cannot step inside full_parameters. Step before it, or after it.")


def _end_trees_on_accelerators(optimizer: Optimizer) -> None:
    """There the engine cannot look at `.grad` without a wait, and so would miss its being cleared through `.data`."""
    units = (unit for unit in [*live_units.values()] if unit.device.type != "cpu")
    watched = {group for unit in units if unit.core.is_reproducible or fan_in_of(unit) for group in unit.groups}
    for group in _places_by_group(parameters_of(optimizer)) if watched else ():
        group.store.steps_on_accelerator += group in watched


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    global steps_taken
    if torch.compiler.is_compiling():
        return
    steps_taken += 1
    _note_step(optimizer, has_ended=True)
    _end_trees_on_accelerators(optimizer)  # Not before the step, whose closure may hold the tree's last backward.
    # A closure may hold the backward that exchanges.
    if has_closure(args, kwargs):
        _require_exchanged(_places_by_group(parameters_of(optimizer)))


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _require_exchanged(by_group: dict[Group, list[int]]) -> None:
    for group, places in by_group.items():
        if group.core.has_open_branch() and set(group.core.kept_gradients()).intersection(places):
            raise RuntimeError(
                f"isoshard: the optimizer cannot see the gradients of '{group.store.label}' before the step's last "
                "micro-batch, since they were dealt by branches. Step after the loop over step.run, or call zero_grad "
                "to drop them."
            )
        if not group.store.placing.is_replicated and (unseen := set(group.core.kept_gradients()).intersection(places)):
            raise RuntimeError(
                f"isoshard: the optimizer cannot see the gradient of '{group.store.entries[min(unseen)].names[0]}' of "
                f"'{group.store.label}', which has not been exchanged. It was made with synchronisation off, or "
                "assigned to the gathered copy. Turn synchronisation on for the step's last backward, or turn it on "
                "and call finalize_backward(). To drop the gradient, call zero_grad."
            )
    replicas.require_same_gradients(by_group)
