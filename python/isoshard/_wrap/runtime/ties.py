"""Gives a weight that is tied across units to the innermost unit that contains all of its modules: its *lender*.

Its gradient then has the bits that it has in one unit. A unit that has given a weight away gathers the lender as well.
"""

from collections.abc import Sequence

from ..._torch.internals import in_functional_call
from ..parameters.entries import Entry
from ..parameters.slots import Slot
from ..parameters.stand_ins import stored_for
from ..parameters.store import store_of
from .groups import Group
from .unit import Unit


def settle(units: Sequence[Unit], *, may_wait: bool) -> list[Unit]:
    """Returns the units that must take their parameters anew. With `may_wait`, a lender may be still to come."""
    if in_functional_call():  # The slots may hold another model's parameters, for that call alone.
        return []
    slots = {unit: unit.own_slots() for unit in units}
    _find_owners(slots)
    owners = {group.store: (unit, group) for unit in units for group in unit.groups}
    changed: dict[Unit, None] = {}
    for unit in units:
        for slot in slots[unit]:
            stored = stored_for(slot.held)
            if (store := store_of(stored)) is None:
                continue
            (owner, group), keeper = owners.get(store, (None, None)), unit.lenders.get(slot.key, unit)
            if owner is keeper:
                continue
            entry = store.entry_of(stored)
            tie = f"'{slot.names[0]}' of '{unit.label}' is tied to '{entry.names[0]}' of '{store.label}'"
            if owner is not None and group is not None and (lender := _innermost_around(units, owner, keeper)):
                involved = dict.fromkeys([unit, keeper, owner, lender])
                _move(entry, slot, group, _group_like(group, entry, lender, list(involved), tie), lender, units)
                changed |= involved
            elif may_wait:
                slot.holder[slot.attribute] = entry.stored
            else:
                raise ValueError(
                    f"isoshard: {tie}, which is in another unit. Wrap a module that contains both, or wrap their "
                    "modules as one list."
                )
    return list(changed)


def _find_owners(slots: dict[Unit, list[Slot]]) -> None:
    """Gives an owner to a tied parameter that no unit has seen, as when a loader has replaced and tied it again."""
    keepers: dict[int, Unit] = {}
    for unit in reversed(slots):
        for slot in slots[unit]:
            keeper = unit.lenders.get(slot.key, unit)
            if store_of(stored_for(slot.held)) is None and keepers.setdefault(id(slot.held), keeper) is not keeper:
                keepers[id(slot.held)].take_parameters()


def _innermost_around(units: Sequence[Unit], first: Unit, second: Unit) -> Unit | None:
    """`units` has the outer ones first."""
    wanted = {*first.modules, *second.modules}
    around = (unit for unit in reversed(units) if wanted <= {m for module in unit.modules for m in module.modules()})
    return next(around, None)


def _group_like(group: Group, entry: Entry, lender: Unit, involved: list[Unit], tie: str) -> Group:
    def layout_of(each: Group) -> object:
        return each.store.placing.cut, each.store.placing.is_replicated

    alike = next((each for each in lender.groups if layout_of(each) == layout_of(group)), None)
    if alike is None or len({unit.compute_dtype_of(entry) for unit in involved}) > 1:
        raise ValueError(
            f"isoshard: {tie}, and their units differ in {'mesh or strategy' if alike is None else 'param_dtype'}. "
            f"Wrap both, and '{lender.label}', with the same options."
        )
    for unit in involved:
        unit.core.release()
    return alike


def _move(entry: Entry, slot: Slot, source: Group, target: Group, lender: Unit, units: Sequence[Unit]) -> None:
    slot.holder[slot.attribute] = entry.stored
    if source is not target:
        source.store.hand_over(entry, target.store)
    keys = {slot.key, *(each.key for each in entry.slots)}
    for unit in units:
        for key in keys:
            unit.lent.pop(key, None)
        for own in unit.own_slots() if unit is not lender else ():
            if own.key in keys:
                unit.lenders[own.key], lender.lent[own.key] = lender, own
