"""Finds the places in a module tree that hold a unit's parameters."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..._torch.internals import WRAPPER_NAMES, child_slots, parameter_slots

SlotKey = tuple[int, str]


@dataclass
class Slot:
    """One attribute of one module. It holds the module weakly, so the engine can keep it without a cycle."""

    module: "weakref.ref[nn.Module]"
    holder: dict[str, Any]
    attribute: str
    names: list[str] = field(default_factory=list)  # Several, if the module is in the tree more than once.
    is_written: bool = False

    @property
    def key(self) -> SlotKey:
        return id(self.holder), self.attribute

    @property
    def held(self) -> Any:
        return self.holder[self.attribute]


def plain_name(name: str) -> str:
    """Without what compiling and checkpointing wrappers add."""
    return ".".join(part for part in name.split(".") if part and part not in WRAPPER_NAMES)


def walk(module: nn.Module, stops_at: Callable[[nn.Module], bool], prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The module and those under it, by every path, without entering any that `stops_at` picks."""
    yield prefix, module
    for name, child in child_slots(module).items():
        if child is not None and not stops_at(child):
            yield from walk(child, stops_at, f"{prefix}{name}.")


def slots_in(modules: Sequence[tuple[str, nn.Module]], is_ignored: Callable[[Slot], bool]) -> list[Slot]:
    slots: dict[SlotKey, Slot] = {}
    for prefix, module in modules:
        is_table = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        is_written = is_table and module.max_norm is not None
        for attribute, parameter in parameter_slots(module).items():
            slot = Slot(weakref.ref(module), parameter_slots(module), attribute, is_written=is_written)
            if parameter is None or is_ignored(slot):
                continue
            slots.setdefault(slot.key, slot).names.append(plain_name(prefix + attribute))
            if is_table and module.sparse and parameter.requires_grad:
                raise NotImplementedError(
                    f"isoshard: '{plain_name(prefix + attribute)}' has sparse=True, and gradients here are dense. "
                    "Set sparse=False, and use Adam in the place of SparseAdam."
                )
    return list(slots.values())
