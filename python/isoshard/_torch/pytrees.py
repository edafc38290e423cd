"""Reaches the tensors in a forward's arguments and results."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# Gets each list, dict and dataclass, and what it was mapped to. It returns what takes its place.
Settle = Callable[[Any, Any], Any]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, settle: Settle | None = None) -> Any:
    """Applies `function` inside tuples, lists, dicts and dataclasses.

    A container in which nothing changes is returned as it is, since a forward may rely on changing it in place.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [map_tensors(function, item, settle) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    members: Iterable[tuple[Any, Any]]
    assign: Any
    if isinstance(value, dict):
        members, assign = value.items(), type(value).__setitem__
    elif isinstance(value, list):
        members, assign = enumerate(value), list.__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        assign = object.__setattr__
    else:
        return value
    result = value
    for key, old in members:
        if (new := map_tensors(function, old, settle)) is not old:
            result = copy.copy(value) if result is value else result
            assign(result, key, new)
    return result if settle is None else settle(value, result)


def cast_float(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor


def cast_floats(dtype: torch.dtype | None, value: Any) -> Any:
    """`None` leaves them as they are."""
    return value if dtype is None else map_tensors(functools.partial(cast_float, dtype), value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
