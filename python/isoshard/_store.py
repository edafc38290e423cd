"""A unit's parameters as they lie in `nn.Module`s: the Python side of the engine's `ParameterStore`."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _C, _stand_ins
from ._entries import Entry, make_entry
from ._placing import Placing
from ._shards import Cut
from ._slots import Slot, SlotKey
from ._torch_internals import completed, distribute_like, local_of, run_post_accumulate_hooks

# Finds ties across units. It goes by `id`, since `Module.to` refuses to convert a DTensor that has a weak reference.
_stores_by_parameter: "weakref.WeakValueDictionary[int, ModuleStore]" = weakref.WeakValueDictionary()


class ModuleStore:
    def __init__(self, label: str, placing: Placing, policy: object) -> None:
        self.label = label
        self.placing = placing
        self.entries: list[Entry] = []
        self.cuts: dict[SlotKey, Cut] = {}
        self.has_new_values = False
        self._policy = policy
        self._hidden: list[tuple[Slot, Tensor, Entry]] = []
        self._newly_set: list[Tensor] = []
        self._is_described = False

    @property
    def slots(self) -> list[Slot]:
        return [slot for entry in self.entries for slot in entry.slots]

    def take(self, slots: list[Slot], name_of: Callable[[Slot], str | None] = lambda _: None) -> None:
        """Makes these the unit's slots, and shards what is in them. If it raises, the module is as it was.

        `name_of` may know a fuller name for another unit's slot than that unit does.
        """
        earlier = {slot.key: entry for entry in self.entries for slot in entry.slots}
        groups = _group_ties(slots, earlier)
        entries = []
        for group, parameter in groups:
            name = f"'{group[0].names[0]}' of '{self.label}'"
            self._require_untied(parameter, name, name_of)
            entry = earlier.get(group[0].key)
            if entry is None or entry.stored is not parameter:
                entry = make_entry(group, parameter, name, entry, self.placing, self._policy)
                self.has_new_values = True
            entries.append(entry)

        for entry, (group, parameter) in zip(entries, groups, strict=True):
            entry.slots = group
            for slot in group:
                slot.holder[slot.attribute] = entry.stored
            _stores_by_parameter[id(entry.stored)] = self
            if parameter is not entry.stored:
                _stand_ins.mark(parameter, entry.stored)
                _stand_ins.forbid_training(parameter, f"'{entry.names[0]}' of '{self.label}'")
        self.entries = entries
        self.cuts = {slot.key: entry.cut for entry in entries for slot in entry.slots}
        self._is_described = False

    def notice_replacements(self) -> None:
        for entry in self.entries:
            for slot in entry.slots:
                held = slot.holder.get(slot.attribute)
                if held is not entry.stored and (held is not entry.gathered or held is None):
                    was_showing = bool(self._hidden)
                    self.show_stored()
                    self.take([slot for slot in self.slots if slot.holder.get(slot.attribute) is not None])
                    if was_showing:
                        self.show_gathered()
                    return

    def hidden_parameters(self) -> list[Tensor]:
        """The stored parameters in whose place the module now shows gathered ones."""
        return [stored for _, stored, _ in self._hidden]

    def _require_untied(self, parameter: Tensor, name: str, name_of: Callable[[Slot], str | None]) -> None:
        stored = _stand_ins.stored_for(parameter)
        store = _stores_by_parameter.get(id(stored), self)
        for entry in store.entries if store is not self else ():
            if entry.stored is stored:
                other = f"'{path}'" if (path := name_of(entry.slots[0])) else f"'{entry.names[0]}' of '{store.label}'"
                raise ValueError(
                    f"isoshard: {name} is tied to {other}, which is in another unit. Put both in one unit: leave "
                    "them to the module that contains both, or wrap their modules as one list."
                )

    # The engine calls the rest: see include/isoshard/parameter_store.h. Its list has the entries, then their parts.

    @torch.compiler.disable
    def changed_parameters(self) -> list[_C.StoredParameter] | None:
        self.notice_replacements()
        if self._is_described and all(map(Entry.is_as_described, self.entries)):
            return None
        self._is_described = False
        for entry in self.entries:
            if (device := local_of(entry.stored).device).type != entry.cut.device.type:
                fix = "Call to_empty, then initialise or load it." if device.type == "meta" else "Move it back."
                raise RuntimeError(
                    f"isoshard: '{entry.names[0]}' of '{self.label}' is on {device}, and belongs on "
                    f"{entry.cut.device.type}. {fix}"
                )
        described = [entry.describe() for entry in self.entries]
        self._is_described = True
        return [parameter for parameter, _ in described] + [part for _, parts in described for part in parts]

    @torch.compiler.disable
    def adopt(self, gathered: list[Tensor]) -> list[Tensor | None]:
        parts = gathered[len(self.entries) :]
        remaining = iter(parts)
        for entry, tensor in zip(self.entries, gathered, strict=False):
            entry.adopt(tensor, list(itertools.islice(remaining, entry.part_count)))
        return [*(entry.gathered for entry in self.entries), *parts]

    @torch.compiler.disable
    def show_gathered(self) -> None:
        for entry in self.entries:
            if entry.assembly:
                entry.gathered = entry.assembly.assemble(local_of(entry.stored))
                _stand_ins.mark(entry.gathered, entry.stored)
            if entry.gathered is not None:
                for slot in entry.slots:
                    self._hidden.append((slot, slot.holder[slot.attribute], entry))
                    slot.holder[slot.attribute] = entry.gathered

    def assembled(self, index: int) -> Tensor:
        entry = self.entries[index]
        return entry.stored if entry.gathered is None else entry.gathered

    @torch.compiler.disable
    def unwrap_gradient(self, index: int, gradient: Any) -> Tensor:
        """Sequence parallelism leaves a partial sum on each tensor-parallel rank."""
        return completed(local_of(gradient.redistribute(placements=self.entries[index].cut.parallel_placements)))

    @torch.compiler.disable
    def show_stored(self) -> None:
        for slot, stored, entry in self._hidden:
            shown = slot.holder.get(slot.attribute)
            # Anything else there is the user's replacement.
            if shown is entry.gathered and shown is not None:
                slot.holder[slot.attribute] = stored
                # Freezing a module that shows gathered parameters reaches only those.
                if shown.requires_grad != entry.requires_grad and entry.shape is not None:
                    stored.requires_grad_(shown.requires_grad)
            if entry.assembly:
                entry.assembly.release()
        self._hidden.clear()

    @torch.compiler.disable
    def gradients(self) -> list[Tensor | None]:
        gradients = [None if (grad := entry.stored.grad) is None else local_of(grad) for entry in self.entries]
        return gradients + [None] * sum(entry.part_count for entry in self.entries)

    @torch.compiler.disable
    def set_gradients(self, gradients: list[Tensor | None]) -> None:
        for entry, gradient in zip(self.entries, gradients, strict=False):
            # As in plain PyTorch, a parameter that was frozen after the forward gets nothing.
            if gradient is not None and entry.stored.requires_grad:
                if entry.stored.grad is None:
                    entry.stored.grad = distribute_like(gradient, entry.stored)
                self._newly_set.append(entry.stored)

    @torch.compiler.disable
    def announce_gradients(self) -> None:
        parameters, self._newly_set = self._newly_set, []
        for parameter in parameters:
            run_post_accumulate_hooks(parameter)


def _group_ties(slots: list[Slot], earlier: dict[SlotKey, Entry]) -> list[tuple[list[Slot], nn.Parameter]]:
    """Slots that hold one parameter are tied, and slots that were tied stay so."""

    def parameter_in(slot: Slot) -> nn.Parameter:
        return slot.holder[slot.attribute]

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
