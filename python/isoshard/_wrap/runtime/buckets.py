"""Divides a replicated unit's parameters among groups, so that the first gradients leave before the last are made."""

from torch.nn.parameter import is_lazy

from ... import _C
from ..parameters.slots import Slot, SlotKey
from ..parameters.stand_ins import stored_for
from ..parameters.store import store_of
from .groups import Group


def choose(engine: _C.Engine, slots: list[Slot]) -> dict[SlotKey, int]:
    """Each slot's bucket."""
    sizes = {id(slot.held): 0 if is_lazy(slot.held) else slot.held.numel() * slot.held.element_size() for slot in slots}
    buckets = dict(zip(sizes, _C.Unit.choose_buckets(engine, [*sizes.values()]), strict=True))
    return {slot.key: buckets[id(slot.held)] for slot in slots}


def homes_of(slots: list[Slot], groups: list[Group], chosen: dict[SlotKey, int]) -> list[Group]:
    """Slots that have been tied since then follow their parameter. New ones go last."""
    by_store = {group.store: group for group in groups}
    known = {key: group for group in groups for key in group.store.cuts}
    by_parameter: dict[int, Group] = {}
    for slot in slots:
        own = known.get(slot.key) or groups[chosen.get(slot.key, -1)]
        by_parameter.setdefault(id(slot.held), by_store.get(store_of(stored_for(slot.held)), own))  # type: ignore[arg-type]
    return [by_parameter[id(slot.held)] for slot in slots]
