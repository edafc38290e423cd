"""`copy.deepcopy` of a replicated module."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ... import _C
from .model import Model
from .unit import UNIT_ATTRIBUTE, Unit

GiveMethods = Callable[[nn.Module, bool], None]


def copy_replicated(module: Any, memo: dict[int, Any], give_methods: GiveMethods) -> nn.Module:
    unit: Unit = module._isoshard_unit
    is_first_member = not any(id(member) in memo for member in unit.modules)
    unit.core.release()
    # A parametrization's class lies on top of the wrapped one, and is kept.
    is_parametrized = parametrize.is_parametrized(module)
    twin = memo[id(module)] = object.__new__(type(module) if is_parametrized else module._isoshard_plain_class)
    state = {name: value for name, value in vars(module).items() if name not in (UNIT_ATTRIBUTE, "_compiled_call_impl")}
    twin.__setstate__(copy.deepcopy(state, memo))
    if not is_parametrized:
        give_methods(twin, True)
    if is_first_member:
        _wrap_like(unit, copy.deepcopy(unit.modules, memo), copy.deepcopy(unit.ignored_parameters, memo))
    return twin


def _wrap_like(unit: Unit, modules: list[nn.Module], ignored: list[nn.Parameter]) -> None:
    twin = Unit(modules, unit.placing, unit.policy, ignored)
    cores = [each.core for each in Model(twin).units]
    twin.broadcasts_buffers = unit.broadcasts_buffers
    twin.groups[0].store.has_new_values = unit.groups[0].store.has_new_values
    behaviour = unit.core.behaviour()
    twin.configure(divide_factor=behaviour.divide_factor, widen_lookups=behaviour.widen_lookups)
    declare = _C.Step.make_reproducible if unit.core.is_reproducible else _C.Unit.set_reduction_tree
    declare(cores, unit.core.reduction_tree())
