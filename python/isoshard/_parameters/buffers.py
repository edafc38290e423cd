"""Knows which buffers hold whatever `to_empty` left in them, among those that no `state_dict` has."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from .._compat.torch_internals import unsaved_buffers, version_of

_emptied: "weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[int, int]]]" = weakref.WeakKeyDictionary()


def note_emptied(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if buffers := unsaved_buffers(module):
            _emptied[module] = {name: _mark_of(buffer) for name, buffer in buffers.items()}


def is_uninitialised(module: nn.Module, name: str) -> bool:
    buffer = unsaved_buffers(module)[name]
    return buffer.is_meta or _emptied.get(module, {}).get(name) == _mark_of(buffer)


def _mark_of(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), version_of(buffer)
