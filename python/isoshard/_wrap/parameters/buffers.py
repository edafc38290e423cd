"""Knows which buffers and parameters hold whatever `to_empty` left in them."""

import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..._torch.internals import tensor_slots
from . import unset
from .store import store_of

# A model may be emptied whole on the host and then sharded, and each rank never touches most of its pages.
_MOST_BYTES_TO_TOUCH = 1 << 20

# The dtype that each tensor of a module had when it was marked.
_emptied: "weakref.WeakKeyDictionary[nn.Module, dict[str, torch.dtype]]" = weakref.WeakKeyDictionary()


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)


def note_emptied(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if tensors := {name: tensor for name, tensor in own_tensors(module) if not nn.parameter.is_lazy(tensor)}:
            _emptied[module] = {name: tensor.dtype for name, tensor in tensors.items()}
        for tensor in tensors.values():
            unset.mark(tensor, only_ends=_is_left_untouched(tensor))


def _is_left_untouched(tensor: Tensor) -> bool:
    is_unwrapped = isinstance(tensor, nn.Parameter) and not isinstance(tensor, DTensor) and store_of(tensor) is None
    return is_unwrapped and tensor.is_cpu and tensor.numel() * tensor.itemsize > _MOST_BYTES_TO_TOUCH


def partly_marked(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str]]:
    """The parameters that nothing has begun to fill, and of which a shard might get none of the mark."""
    return [
        (module, name)
        for module in modules
        if module in _emptied
        for name, parameter in module.named_parameters(recurse=False)
        if _is_left_untouched(parameter) and unset.has_marked_ends(parameter)
    ]


def forget(modules: Iterable[nn.Module]) -> None:
    """Call it once the modules have been found filled."""
    for module in modules:
        _emptied.pop(module, None)


def was_emptied(module: nn.Module) -> bool:
    return module in _emptied


def is_uninitialised(module: nn.Module, name: str) -> bool:
    """It looks only at this rank's part of the tensor."""
    tensor, dtypes = tensor_slots(module, name)[name], _emptied.get(module)
    if tensor.is_meta or dtypes is None:
        return bool(tensor.is_meta)
    return unset.is_marked(tensor, was_converted=dtypes.get(name, tensor.dtype) != tensor.dtype)
