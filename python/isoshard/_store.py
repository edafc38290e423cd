"""A unit's parameters as they lie in `nn.Module`s: the Python side of the engine's `ParameterStore`."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from . import _C, _shards
from ._engines import device_of
from ._slots import Slot
from ._torch_internals import distribute_like, local_of, run_post_accumulate_hooks

# Which store has taken which parameter, to find ties across units. Stored parameters go by their `id`, since
# `Module.to` refuses to convert a DTensor that has a weak reference.
_stores_by_parameter_id: "weakref.WeakValueDictionary[int, ModuleStore]" = weakref.WeakValueDictionary()
_replaced_by_shards: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _owner_of(parameter: Tensor) -> "tuple[ModuleStore, Slot] | None":
    if store := _stores_by_parameter_id.get(id(parameter)):
        for entry in store.entries:
            if entry.stored is parameter:
                return store, entry.slots[0]
    reference, slot = _replaced_by_shards.get(parameter, (lambda: None, None))
    return (store, slot) if (store := reference()) else None


@dataclass
class Entry:
    """One parameter, which a tie puts in several slots."""

    slots: list[Slot]
    stored: nn.Parameter
    strides: list[int]
    compute_dtype: torch.dtype | None = None
    gathered: Tensor | None = None

    # What the engine was last told.
    values: Tensor | None = None
    shape: torch.Size | None = None
    requires_grad: bool = False

    @property
    def names(self) -> list[str]:
        return [name for slot in self.slots for name in slot.names]


class ModuleStore:
    def __init__(self, label: str, mesh: DeviceMesh, is_replicated: bool) -> None:
        self.label = label
        self.mesh = mesh
        self.is_replicated = is_replicated
        self.entries: list[Entry] = []
        self.has_new_values = False
        self._hidden: list[tuple[Slot, Tensor, Entry]] = []
        self._newly_set: list[Tensor] = []
        self._is_reported = False

    @property
    def slots(self) -> list[Slot]:
        return [slot for entry in self.entries for slot in entry.slots]

    def take(self, slots: list[Slot], name_of: Callable[[Slot], str | None] = lambda _: None) -> None:
        """Makes these the unit's slots, and shards what is in them. Slots that were tied stay tied.

        `name_of` may know a fuller name for another unit's slot than that unit does.
        """
        is_first = not self.entries
        earlier = {slot.key: entry for entry in self.entries for slot in entry.slots}
        groups = self._group_ties(slots, earlier)
        # Everything is checked before anything changes.
        for group, parameter in groups:
            self._require_untied(group[0], parameter, name_of)
            self._require_usable(group[0], parameter)

        entries = []
        for group, parameter in groups:
            entry = earlier.pop(group[0].key, None)
            if entry is None or entry.stored is not parameter:
                entry = self._make_entry(group, parameter, entry, keep_identity=not is_first)
            entry.slots = group
            for slot in group:
                slot.holder[slot.attribute] = entry.stored
            entries.append(entry)
        self.entries = entries
        self._is_reported = False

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

    @staticmethod
    def _group_ties(slots: list[Slot], earlier: dict[tuple[int, str], Entry]) -> list[tuple[list[Slot], nn.Parameter]]:
        # `to_empty` and `load_state_dict(assign=True)` give each slot of a tie a new parameter. The first one wins.
        replacements: dict[int, nn.Parameter] = {}
        for slot in slots:
            entry = earlier.get(slot.key)
            if entry is not None and slot.holder[slot.attribute] is not entry.stored:
                replacements.setdefault(id(entry), slot.holder[slot.attribute])
        groups: dict[int, tuple[list[Slot], nn.Parameter]] = {}
        for slot in slots:
            parameter = replacements.get(id(earlier.get(slot.key)), slot.holder[slot.attribute])
            groups.setdefault(id(parameter), ([], parameter))[0].append(slot)
        return list(groups.values())

    def _require_untied(self, slot: Slot, parameter: Tensor, name_of: Callable[[Slot], str | None]) -> None:
        store, other = _owner_of(parameter) or (self, slot)
        if store is not self:
            known_as = f"'{name}'" if (name := name_of(other)) else f"'{other.names[0]}' of '{store.label}'"
            raise ValueError(
                f"isoshard: '{slot.names[0]}' of '{self.label}' is tied to {known_as}, which is in another unit. Put "
                "both in one unit: leave them to the module that contains both, or wrap their modules as one list."
            )

    def _require_usable(self, slot: Slot, parameter: Tensor) -> None:
        name = f"'{slot.names[0]}' of '{self.label}'"
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"isoshard: {name} has no shape yet. Run one forward before wrapping a lazy module.")
        if parameter.layout != torch.strided or parameter.is_quantized:
            raise NotImplementedError(f"isoshard: {name} is not a dense tensor. Pass it in ignored_params.")
        if isinstance(parameter, DTensor):
            is_ours = parameter.device_mesh == self.mesh and parameter.placements == (_shards.placement_for(parameter),)
            if self.is_replicated or not is_ours:
                raise NotImplementedError(
                    f"isoshard: {name} is a DTensor with placements {parameter.placements} on {parameter.device_mesh}. "
                    "Tensor-parallel parameters are not supported; pass it in ignored_params."
                )
        if type(local_of(parameter)) not in (Tensor, nn.Parameter):
            raise NotImplementedError(
                f"isoshard: {name} is a {type(local_of(parameter)).__name__}, a tensor subclass that cannot be cut "
                "into shards. Pass it in ignored_params."
            )

    def _make_entry(self, slots: list[Slot], given: nn.Parameter, earlier: Entry | None, keep_identity: bool) -> Entry:
        strides = _shards.unusual_strides(given)
        stored = given
        if self.is_replicated:
            if not given.is_meta and given.device != device_of(self.mesh):
                given.data = given.data.to(device_of(self.mesh))
        elif isinstance(given, DTensor):
            strides = earlier.strides if earlier and earlier.stored.shape == given.shape else []
        else:
            stored = nn.Parameter(_shards.shard(given, self.mesh), given.requires_grad)
            if given.grad is not None:
                stored.grad = _shards.shard(given.grad, self.mesh)
            vars(stored).update({key: value for key, value in vars(given).items() if key not in vars(stored)})
            if keep_identity:
                stored = self._become(given, stored, slots[0])
            else:
                _replaced_by_shards[given] = (weakref.ref(self), slots[0])
                if given.requires_grad:
                    given.register_hook(partial(_complain_of_stale_use, slots[0].names[0], self.label))
        _stores_by_parameter_id[id(stored)] = self
        self.has_new_values = True
        if earlier is None:
            return Entry(slots, stored, strides)
        return Entry(slots, stored, strides, earlier.compute_dtype, earlier.gathered)

    def _become(self, whole: nn.Parameter, sharded: nn.Parameter, slot: Slot) -> nn.Parameter:
        """Shards a parameter that was assigned after wrapping in place, since an optimizer may already hold it."""
        try:
            torch.utils.swap_tensors(whole, sharded)
        except RuntimeError as error:
            raise RuntimeError(
                f"isoshard: '{slot.names[0]}' of '{self.label}' was replaced by a tensor that is in use elsewhere, so "
                "it cannot be sharded. Assign a new nn.Parameter."
            ) from error
        return whole

    # The engine calls the rest. See include/isoshard/parameter_store.h.

    @torch.compiler.disable
    def changed_parameters(self) -> list[_C.StoredParameter] | None:
        self.notice_replacements()
        if self._is_reported and all(
            local_of(entry.stored) is entry.values
            and entry.stored.requires_grad == entry.requires_grad
            and (not self.is_replicated or entry.stored.shape == entry.shape)
            for entry in self.entries
        ):
            return None
        described = [self._describe(entry) for entry in self.entries]
        self._is_reported = True
        return described

    def _describe(self, entry: Entry) -> _C.StoredParameter:
        values = local_of(entry.stored)
        if values.device.type != self.mesh.device_type:
            fix = "Call to_empty, then initialise or load it." if values.is_meta else "Move it back."
            raise RuntimeError(
                f"isoshard: '{entry.names[0]}' of '{self.label}' is on {values.device}, and the mesh is on "
                f"{self.mesh.device_type}. {fix}"
            )
        entry.values, entry.requires_grad, entry.shape = values, entry.stored.requires_grad, entry.stored.shape
        return _C.StoredParameter(
            names=entry.names,
            shape=entry.shape,
            strides=entry.strides,
            values=values,
            requires_grad=entry.requires_grad,
            compute_dtype=entry.compute_dtype,
            is_written=any(slot.is_written for slot in entry.slots),
        )

    @torch.compiler.disable
    def adopt(self, gathered: list[Tensor | None]) -> list[Tensor | None]:
        for entry, tensor in zip(self.entries, gathered, strict=True):
            entry.gathered = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            if entry.gathered is not None:
                vars(entry.gathered).update({k: v for k, v in vars(entry.stored).items() if not k.startswith("_")})
        return [entry.gathered for entry in self.entries]

    @torch.compiler.disable
    def show_gathered(self) -> None:
        for entry in self.entries:
            if entry.gathered is not None:
                for slot in entry.slots:
                    self._hidden.append((slot, slot.holder[slot.attribute], entry))
                    slot.holder[slot.attribute] = entry.gathered

    @torch.compiler.disable
    def show_stored(self) -> None:
        for slot, stored, entry in self._hidden:
            shown = slot.holder.get(slot.attribute)
            # Anything else there is the user's replacement.
            if shown is entry.gathered and shown is not None:
                slot.holder[slot.attribute] = stored
                # Freezing a module that shows gathered parameters reaches only those.
                if shown.requires_grad != entry.requires_grad and entry.values is not None:
                    stored.requires_grad_(shown.requires_grad)
        self._hidden.clear()

    @torch.compiler.disable
    def gradients(self) -> list[Tensor | None]:
        return [None if (grad := entry.stored.grad) is None else local_of(grad) for entry in self.entries]

    @torch.compiler.disable
    def set_gradients(self, gradients: list[Tensor | None]) -> None:
        for entry, gradient in zip(self.entries, gradients, strict=True):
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


def _complain_of_stale_use(name: str, label: str, gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        f"isoshard: '{name}' of '{label}' was sharded, but the tensor that it was before is still being trained "
        "through something outside that unit. If the weight is tied, wrap both of its modules in one unit."
    )
