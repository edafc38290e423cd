"""An outermost unit and the units under it: what can only be checked or done for a model as a whole."""

import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from ... import _C
from ..._torch.internals import in_backward, in_custom_forward, in_functional_call, outside_function_modes
from ..parameters import buffers
from ..parameters.slots import plain_name
from ..parameters.store import store_of
from ..precision import boundaries
from ..precision.policies import overrides_of
from . import emptying, means, replicas, ties
from .groups import Group
from .unit import Forward, Unit, unit_of

_roots: weakref.WeakSet[Unit] = weakref.WeakSet()

# Both go by the `id` of a store, which must not hold its unit: the engine holds the store, where no collector sees.
live_units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
_units_by_store: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()


def unit_holding(parameter: Tensor) -> Unit | None:
    """`parameter` is a stored one."""
    store = store_of(parameter)
    return None if store is None else _units_by_store.get(id(store))


def group_holding(parameter: Tensor) -> Group | None:
    unit = unit_holding(parameter)
    return None if unit is None else next(group for group in unit.groups if id(parameter) in group.store.places)


def live_groups() -> list[Group]:
    return [group for unit in [*live_units.values()] for group in unit.groups]


def named_units(*modules: nn.Module) -> dict[Unit, str]:
    """The units at and under the modules, outermost first."""
    units: dict[Unit, str] = {}
    for module in modules:
        for name, child in module.named_modules():
            if unit := unit_of(child):
                units.setdefault(unit, plain_name(name))
    return units


class Model:
    def __init__(self, root: Unit) -> None:
        self.root, root.model = root, self
        self.units: list[Unit] = []
        self.run_opened: Callable[[Unit, Forward, tuple[Any, ...], dict[str, Any]], Any] | None = None
        self.join_forward: Callable[[], bool] | None = None
        self._modules: list[nn.Module] = []
        self._outline: list[object] | None = None
        self._is_introduced = False
        self._was_synchronising = True
        self._may_be_empty = True
        self._emptied_with: weakref.ref[nn.Module] | None = None
        self._unsure_means: list[means.Suspect] = []

        changed = ties.settle([root, *named_units(*root.modules)], may_wait=True)
        for unit in reversed(changed):
            if unit is not root:
                unit.take_parameters()
        root.attach()
        self._find_units()
        _roots.add(root)
        live_units[id(root.groups[0].store)] = root
        _units_by_store.update({id(group.store): root for group in root.groups})

    def prepare_for(self, unit: Unit) -> None:
        """Runs before each forward of each unit."""
        if unit is self.root and not in_backward():
            is_prepared = self.join_forward is not None and self.join_forward()
            self._link_for_forward()
            if torch.is_grad_enabled() and not is_prepared:
                replicas.keep_in_step(self.units, with_buffers=self.take_turn_for_buffers())
        elif not self._is_introduced:
            self._link_for_forward()
        if self._may_be_empty:
            self._check_first_values()
        if self._unsure_means and (torch.is_grad_enabled() or in_custom_forward()):
            self._unsure_means = means.require_clear(self._unsure_means)

    @staticmethod
    def note_emptied(outer: nn.Module, modules: set[nn.Module]) -> None:
        """Tells every model that `outer.to_empty` has reached those modules."""
        for model in [cast(Model, root.model) for root in _roots]:
            if outer not in model.root.modules and model.root.modules[0] in modules:
                model._emptied_with = weakref.ref(outer)
            model._may_be_empty = model._may_be_empty or not modules.isdisjoint(model._modules)

    def take_turn_for_buffers(self) -> bool:
        """Whether this forward copies them. As under DDP, it does unless the last ran without synchronisation."""
        was_synchronising = self._was_synchronising
        self._was_synchronising = self.root.core.is_reproducible or self.root.core.behaviour().sync_gradients
        return was_synchronising

    def link(self, *, anew: bool = False) -> None:
        """Introduces the units to the engine, the first time and whenever the module tree has changed."""
        if anew:
            self._outline = None
        self._follow_modules()
        if not self._is_introduced and not self.root.is_fake:
            _C.Unit.link([(unit.label, unit.core) for unit in self.units])
            self._unsure_means = means.suspects_in(self.units)
            if any(root.engine.ranks != self.root.engine.ranks for root in [*_roots]):
                means.watch_optimizers(group_holding)
        self._is_introduced = True

    def settle_ties(self) -> None:
        """Settles ties that were made after wrapping. Later ones are not looked for, which would slow each step."""
        for unit in ties.settle(self.units, may_wait=False) if self._outline is None else ():
            unit.take_parameters()

    def _link_for_forward(self) -> None:
        """One rank may evaluate a replicated model alone, even a copy that the others do not have."""
        is_alone = not self._is_introduced and not (torch.is_grad_enabled() or in_custom_forward())
        if is_alone and all(unit.placing.is_replicated for unit in self.units):
            self._follow_modules()
        else:
            self.link()

    def _follow_modules(self) -> None:
        if _C.outline_of(self._modules) == self._outline:
            return
        self._is_introduced = False
        self._find_units()
        for unit in self.units:
            unit.core.release()
        ties.settle(self.units, may_wait=False)
        for unit in reversed(self.units):
            unit.take_parameters()
        self._require_overrides_to_match()
        if any(unit.is_fake for unit in self.units):
            for unit in self.units:
                unit.is_fake = True  # One may have no parameters of its own.

        self._modules = [child for module in self.root.modules for child in module.modules()]
        self._outline = _C.outline_of(self._modules)
        self._may_be_empty = self._may_be_empty or any(map(buffers.was_emptied, self._modules))
        if any(overrides_of(u.policy) or any(entry.compute_dtype for entry in u.entries) for u in self.units):
            boundaries.install(self._modules)

    def _check_first_values(self) -> None:
        if self.root.is_fake or in_backward() or in_functional_call():
            return
        # A rank may run a replicated model alone, and it has all of the model to look at.
        is_alone = all(unit.placing.is_replicated for unit in self.units)
        outer = None if self._emptied_with is None else self._emptied_with()
        with outside_function_modes():
            emptying.require_filled(self.root, outer, is_alone=is_alone)
            if not is_alone:
                replicas.require_same_unsharded_parts(self.units)
        self._may_be_empty = False

    def _find_units(self) -> None:
        names = named_units(*self.root.modules)
        self.units = list(names)
        for unit in self.units[1:]:
            unit.model = self
            for group in unit.groups:
                group.store.label = names[unit]
            _roots.discard(unit)
            if unit.reshards_if_nested:
                unit.configure(reshard_after_forward=True)

    def _require_overrides_to_match(self) -> None:
        # Blocks with no wrapped root know each other only by the policy object that they share.
        relatives = [unit for unit in _roots if unit.policy is self.root.policy] if len(self.units) == 1 else []
        for pattern in dict.fromkeys(pattern for unit in self.units for pattern in overrides_of(unit.policy)):
            users = [unit for unit in self.units + relatives if pattern in overrides_of(unit.policy)]
            _C.require_match(pattern, [name for unit in users for entry in unit.entries for name in entry.names])
