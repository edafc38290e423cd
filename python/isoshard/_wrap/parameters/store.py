"""A unit's parameters as they lie in `nn.Module`s: the Python side of the engine's `ParameterStore`."""

import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from ... import _C
from ..._torch.internals import is_wrapper, local_of, never_compiled, parameter_slots, version_of
from . import stand_ins
from .entries import Entry, make_entry
from .gradients import local_gradient, plain_term, set_local_gradient
from .placing import Placing
from .shards import Cut
from .slots import Slot, SlotKey
from .visitors import is_visitor

# Finds ties across units. It goes by `id`, since `Module.to` refuses to convert a DTensor that has a weak reference.
_stores_by_parameter: "weakref.WeakValueDictionary[int, ModuleStore]" = weakref.WeakValueDictionary()


def store_of(parameter: Tensor) -> "ModuleStore | None":
    """`parameter` is a stored one."""
    store = _stores_by_parameter.get(id(parameter))
    return store if store is not None and id(parameter) in store.places else None


class ModuleStore:
    def __init__(self, label: str, placing: Placing, policy: object) -> None:
        self.label = label
        self.placing = placing
        self.entries: list[Entry] = []
        self.places: dict[int, int] = {}  # Each entry's index, by the `id` of its stored parameter.
        self.cuts: dict[SlotKey, Cut] = {}
        self.has_new_values = False
        self.steps_on_accelerator = 0
        self._policy = policy
        self.shows_gathered = False
        self._to_announce: dict[int, Entry] = {}
        self.snapshot: _C.Snapshot | None = None
        self._table: _C.SlotTable | None = None
        self._assembled: list[Entry] = []  # Made with the table.
        # Runs once, when the engine next looks at the parameters.
        self._check: Callable[[], None] | None = None
        # In a unit with buckets. Given another store, it takes all their parameters anew if that is one of them.
        self.take_with_siblings: Callable[[], Callable[[object], bool] | None] = lambda: None
        self._described: list[_C.StoredParameter] = []

    def take(self, slots: list[Slot]) -> None:
        """Makes these the store's slots, and shards what is in them. If it raises, the module is as it was."""
        earlier = {slot.key: entry for entry in self.entries for slot in entry.slots}
        groups = _group_ties(slots, earlier)
        entries = []
        for group, parameter in groups:
            name = f"'{group[0].names[0]}' of '{self.label}'"
            self._require_untied(parameter, name)
            entry = earlier.get(group[0].key)
            if entry is None or entry.stored is not parameter:
                entry = make_entry(group, parameter, name, entry, self.placing, self._policy)
                self.has_new_values = True
            entries.append(entry)

        visited = {slot.key for slot in slots if _is_visited(slot, earlier)}
        for entry, (group, parameter) in zip(entries, groups, strict=True):
            entry.slots = group
            for slot in group:
                if slot.key not in visited:
                    slot.holder[slot.attribute] = entry.stored
            _stores_by_parameter[id(entry.stored)] = self
            if parameter is not entry.stored:
                stand_ins.retire(parameter, entry.stored, f"'{entry.names[0]}' of '{self.label}'")
        self._set_entries(entries)

    def hand_over(self, entry: Entry, other: "ModuleStore") -> None:
        """Neither may be showing gathered parameters."""
        self._set_entries([each for each in self.entries if each is not entry])
        other._set_entries([*other.entries, entry])
        _stores_by_parameter[id(entry.stored)] = other

    def entry_of(self, stored: Tensor) -> Entry:
        return self.entries[self.places[id(stored)]]

    def _set_entries(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.cuts = {slot.key: entry.cut for entry in entries for slot in entry.slots}
        self.places = {id(entry.stored): index for index, entry in enumerate(entries)}
        self.snapshot = self._table = None

    def table(self) -> _C.SlotTable:
        if self._table is None:
            self._table = _C.SlotTable(self.entries)
            self._assembled = [entry for entry in self.entries if entry.assembly]
        return self._table

    def notice_replacements(self) -> None:
        if self.snapshot is not None and self.snapshot.still_holds():
            return
        for entry in self.entries:
            for slot in entry.slots:
                held = slot.holder.get(slot.attribute)
                if held is None or not (held is entry.stored or held is entry.gathered or is_visitor(held, entry)):
                    was_showing = self.shows_gathered
                    self.show_stored()
                    self._take_anew()
                    if was_showing:
                        self.show_gathered()
                    return

    def _take_anew(self) -> None:
        slots = [slot for entry in self.entries for slot in entry.slots if slot.holder.get(slot.attribute) is not None]
        others = {store_of(stand_ins.stored_for(slot.held)) for slot in slots} - {self, None}
        if not ((take_all := self.take_with_siblings()) and any(map(take_all, others))):
            self.take(slots)

    def check_before_next_pass(self, check: Callable[[], None]) -> None:
        self._check, self.snapshot = check, None

    def pin_shards(self) -> None:
        """Offloaded shards that were made after wrapping, as a meta model's are, start in ordinary memory."""
        for entry in self.entries:
            local = local_of(entry.stored)
            if entry.cut.pins and local.is_cpu and local.numel() and not is_wrapper(local) and not local.is_pinned():
                local.data = local.detach().pin_memory()
                self.snapshot = None

    def annotate_gathered(self) -> None:
        for entry in self.entries if self.placing.cut.whole_mesh else ():
            if entry.cut.annotations is not None and entry.gathered is not None:
                entry.cut.annotations.put_on(entry.gathered)

    def _require_untied(self, parameter: Tensor, name: str) -> None:
        stored = stand_ins.stored_for(parameter)
        if (store := store_of(stored)) is not None and store is not self:
            raise ValueError(
                f"isoshard: {name} is tied to '{store.entry_of(stored).names[0]}' of '{store.label}', which is in "
                "another unit. Tie them before the first forward, under a wrapped module that contains both."
            )

    # The engine calls the rest: see include/isoshard/parameter_store.h. Its list has the entries, then their parts.

    def describe(self) -> _C.Snapshot:
        self.snapshot = None
        self._run_check()
        self.notice_replacements()
        self._follow_freezing()
        for entry in self.entries:
            entry.follow_gather_hooks(self._policy)
            if (device := local_of(entry.stored).device) != entry.cut.device:
                fix = "Call to_empty, then initialise or load it." if device.type == "meta" else "Move it back."
                raise RuntimeError(
                    f"isoshard: '{entry.names[0]}' of '{self.label}' is on {device}, and belongs on "
                    f"{entry.cut.device}. {fix}"
                )
        self.pin_shards()
        self._table = None
        described = [entry.describe() for entry in self.entries]
        self._described = [parameter for parameter, _ in described] + [p for _, parts in described for p in parts]
        return self._take_snapshot()

    def trainable(self) -> list[bool]:
        self._run_check()
        self._follow_freezing()
        return [entry.requires_grad for entry in self.entries] + [False] * self._part_count()

    def parameter(self, index: int) -> Tensor | None:
        return self.entries[index].stored if index < len(self.entries) else None

    def adopt(self, gathered: list[Tensor]) -> list[Tensor | None]:
        parts = gathered[len(self.entries) :]
        remaining = iter(parts)
        self._table = None
        for entry, tensor in zip(self.entries, gathered, strict=False):
            entry.adopt(tensor, list(itertools.islice(remaining, entry.part_count)))
        self._take_snapshot()
        return [*(entry.gathered for entry in self.entries), *parts]

    def show_gathered(self) -> None:
        self.shows_gathered = True
        table = self.table()
        table.show_copies()
        if self._assembled:
            self._put_back()
            self._table = None
            for entry in self._assembled:
                entry.assemble()
            self.table().show_copies()

    def assembled(self, index: int) -> Tensor:
        entry = self.entries[index]
        return entry.stored if entry.gathered is None else entry.gathered

    def unwrap_gradient(self, index: int, gradient: Any) -> Tensor:
        entry = self.entries[index]
        return plain_term(gradient, entry.cut, entry.stored.shape)

    def show_stored(self) -> None:
        self._put_back().rest_copies()
        self.shows_gathered = False

    def release_copies(self) -> None:
        self._put_back().release_copies()
        self.shows_gathered = False
        for entry in self._assembled:
            if entry.assembly:
                entry.assembly.release()

    def show_gradients(self) -> None:
        self.table().rest_copies()

    def gradients(self) -> list[Tensor | None]:
        return [local_gradient(entry.stored) for entry in self.entries] + [None] * self._part_count()

    def count_gradient_writes(self) -> int:
        """A write to a DTensor moves its own counter. One through `.data` moves none, so a step counts as one too."""
        gradients = (entry.stored.grad for entry in self.entries)
        return self.steps_on_accelerator + sum(version_of(gradient) for gradient in gradients if gradient is not None)

    def set_gradient(self, index: int, gradient: Tensor) -> None:
        """For those that the table has left."""
        set_local_gradient(self.entries[index].stored, gradient)
        self._to_announce[index] = self.entries[index]

    def clear_gradient(self, index: int) -> None:
        self.entries[index].stored.grad = None

    def announce_gradients(self) -> None:
        entries, self._to_announce = self._to_announce, {}
        for entry in entries.values():
            if entry.stored.grad is not None:
                for tensor in [entry.stored] if entry.copy is None else [entry.stored, entry.copy.tensor]:
                    for hook in list((_C.post_accumulate_hooks(tensor) or {}).values()):
                        hook(entry.stored)

    def _put_back(self) -> _C.SlotTable:
        if not self.table().is_intact():
            self._follow_freezing()
            for entry in self.entries:
                for slot in entry.slots:
                    if slot.attribute not in slot.holder:
                        _follow_move(slot, entry)
            self._table = None
        (table := self.table()).show_stored()
        return table

    def _run_check(self) -> None:
        check, self._check = self._check, None
        if check is not None:
            check()

    def _take_snapshot(self) -> _C.Snapshot:
        slots = [(s.holder, s.attribute, entry.stored, entry.gathered) for entry in self.entries for s in entry.slots]
        tensors = [tensor for entry in self.entries for tensor in (entry.stored, entry.gathered) if tensor is not None]
        # A wrapper's parts are made anew for every forward.
        is_lasting = not any(entry.is_assembled for entry in self.entries)
        self.snapshot = _C.Snapshot(self._described, slots, tensors, is_lasting)
        return self.snapshot

    def _part_count(self) -> int:
        return sum(entry.part_count for entry in self.entries)

    def _follow_freezing(self) -> None:
        for entry in self.entries:
            if entry.follow_freezing():
                self.snapshot = None


# The engine may call a store from inside a compiled forward.
for _method in filter(inspect.isfunction, vars(ModuleStore).values()):
    never_compiled(_method)


def _follow_move(slot: Slot, entry: Entry) -> None:
    """A parametrization that is registered during a forward moves the gathered copy into a child."""
    module = slot.module()
    for child in () if module is None else module.modules():
        for attribute, held in parameter_slots(child).items():
            if held is entry.gathered and held is not None:
                slot.module, slot.holder, slot.attribute = weakref.ref(child), parameter_slots(child), attribute
                return


def _is_visited(slot: Slot, entries: dict[SlotKey, Entry]) -> bool:
    return slot.key in entries and is_visitor(slot.holder[slot.attribute], entries[slot.key])


def _group_ties(slots: list[Slot], earlier: dict[SlotKey, Entry]) -> list[tuple[list[Slot], nn.Parameter]]:
    """Slots that hold one parameter are tied, and slots that were tied stay so."""

    def parameter_in(slot: Slot) -> nn.Parameter:
        held: Any = slot.held
        return earlier[slot.key].stored if _is_visited(slot, earlier) else cast(nn.Parameter, stand_ins.resolved(held))

    # `to_empty` and `load_state_dict(assign=True)` give each slot of a tie a new parameter. The first one wins.
    replacements: dict[int, nn.Parameter] = {}
    for slot in slots:
        entry = earlier.get(slot.key)
        if entry is not None and parameter_in(slot) is not entry.stored:
            replacements.setdefault(id(entry), parameter_in(slot))
    # A weight that is tied while its unit shows gathered parameters is tied to the gathered copy.
    copies = {id(entry.gathered): entry.stored for entry in earlier.values() if entry.gathered is not None}
    groups: dict[int, tuple[list[Slot], nn.Parameter]] = {}
    for slot in slots:
        parameter = replacements.get(id(earlier.get(slot.key)), parameter_in(slot))
        parameter = copies.get(id(parameter), parameter)
        groups.setdefault(id(parameter), ([], parameter))[0].append(slot)
    return list(groups.values())
