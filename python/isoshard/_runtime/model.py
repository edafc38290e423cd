"""An outermost unit and the units under it: what can only be checked or done for a model as a whole."""

import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .. import _C
from .._compat.torch_internals import in_backward, in_functional_call
from .._parameters.slots import outline_of, plain_name
from .._parameters.store import store_of
from .._parameters.subclasses import plain_parts
from .._precision import boundaries
from .._precision.policies import overrides_of
from .unit import Unit, unit_of

_roots: weakref.WeakSet[Unit] = weakref.WeakSet()

# By the `id` of its store, which must not hold it: the engine holds the store, where no collector sees.
live_units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()


def unit_holding(parameter: Tensor) -> Unit | None:
    """For a stored parameter."""
    store = store_of(parameter)
    return None if store is None else live_units.get(id(store))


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
        self._modules: list[nn.Module] = []
        self._outline: list[tuple[object, ...]] | None = None
        self._find_units()
        _roots.add(root)
        live_units[id(root.store)] = root

    def prepare_for(self, unit: Unit) -> None:
        """Runs before each forward of each unit."""
        if unit is self.root and not in_backward():
            self.link()
            if torch.is_grad_enabled():
                keep_replicas_in_step(self.units)
        elif self._outline is None:
            self.link()

    def link(self) -> None:
        """Introduces the units to the engine, the first time and whenever the module tree has changed."""
        if outline_of(self._modules) == self._outline:
            return
        self._find_units()
        for unit in self.units:
            unit.core.release()
            unit.take_parameters()
        self._require_overrides_to_match()
        if any(unit.is_fake for unit in self.units):
            for unit in self.units:
                unit.is_fake = True  # One may have no parameters of its own.
        else:
            _C.Unit.link([(unit.store.label, unit.core) for unit in self.units])

        self._modules = [child for module in self.root.modules for child in module.modules()]
        self._outline = outline_of(self._modules)
        if any(overrides_of(u.policy) or any(entry.compute_dtype for entry in u.store.entries) for u in self.units):
            boundaries.install(self._modules)

    def _find_units(self) -> None:
        names = named_units(*self.root.modules)
        self.units = list(names)
        for unit in self.units[1:]:
            unit.model = self
            unit.store.label = names[unit]
            _roots.discard(unit)
            if unit.reshards_if_nested:
                unit.configure(reshard_after_forward=True)

    def _require_overrides_to_match(self) -> None:
        # Blocks with no wrapped root know each other only by the policy object that they share.
        relatives = [unit for unit in _roots if unit.policy is self.root.policy] if len(self.units) == 1 else []
        for pattern in dict.fromkeys(pattern for unit in self.units for pattern in overrides_of(unit.policy)):
            users = [unit for unit in self.units + relatives if pattern in overrides_of(unit.policy)]
            _C.require_match(pattern, [name for unit in users for entry in unit.store.entries for name in entry.names])


def keep_replicas_in_step(units: Sequence[Unit]) -> None:
    """As DDP does, copies rank 0's buffers to the other ranks, and with them any parameters that are new."""
    replicated = [unit for unit in units if unit.store.placing.is_replicated and not unit.is_fake]
    for engine, group in itertools.groupby(replicated, key=lambda unit: unit.engine):
        tensors: dict[Tensor, None] = {}
        buffers: dict[Tensor, None] = {}
        for unit in group:
            unit.store.notice_replacements()
            if unit.store.has_new_values:
                unit.core.release()
                tensors |= dict.fromkeys(entry.stored for entry in unit.store.entries)
                unit.store.has_new_values = False
            buffers |= dict.fromkeys(b for module in unit.buffer_holders for b in module.buffers(recurse=False))
        # In a functional call they may be the caller's.
        tensors |= {} if buffers and in_functional_call() else buffers
        if tensors:
            parts = [part for tensor in tensors if not isinstance(tensor, DTensor) for part in plain_parts(tensor)]
            engine.broadcast("the copying of rank 0's parameters and buffers", parts)
