"""Knows which buffers and parameters hold whatever `to_empty` left in them."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from .._compat.torch_internals import tensor_slots, version_of

_emptied: "weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[int, int]]]" = weakref.WeakKeyDictionary()


def note_emptied(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if tensors := [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            _emptied[module] = {name: _mark_of(tensor) for name, tensor in tensors}


def is_uninitialised(module: nn.Module, name: str) -> bool:
    tensor = tensor_slots(module, name)[name]
    return tensor.is_meta or _emptied.get(module, {}).get(name) == _mark_of(tensor)


def _mark_of(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), version_of(tensor)
