"""Reaches the tensors in a forward's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `function` inside tuples, lists, dicts and dataclasses.

    A container in which nothing changes is returned as it is, since a forward may rely on changing it in place.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return _map_members(function, value, value, type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return _map_members(function, value, members, object.__setattr__)
    return value


def _map_members(
    function: Callable[[Tensor], Tensor], value: Any, members: dict[Any, Any], assign: Callable[[Any, Any, Any], None]
) -> Any:
    result = value
    for key, old in members.items():
        new = map_tensors(function, old)
        if new is not old:
            result = copy.copy(value) if result is value else result
            assign(result, key, new)
    return result


def cast_floats(dtype: torch.dtype | None, value: Any) -> Any:
    """`None` leaves them as they are."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor

    return value if dtype is None else map_tensors(cast, value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
