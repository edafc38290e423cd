"""State that a script keeps in attributes of its callbacks and modules, where no trainer's checkpoint looks.

A snapshot has the attributes that have changed since training began. The others may differ between ranks, as a rank's
number does, and the restarted script sets them again.
"""

import enum
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ... import _C
from ..._torch.internals import unsaved_buffers
from ..._torch.pytrees import map_tensors, tensors_in

_SCALARS = type(None), bool, int, float, complex, str, bytes, np.generic, enum.Enum
_DEEPEST = 16
_LIBRARIES = "transformers", "trl", "lightning", "pytorch_lightning"


class _Saved(NamedTuple):
    value: Any
    is_state_dict: bool
    is_on_device: bool


def is_scripts_own(thing: Any) -> bool:
    """`thing` is a class or a function."""
    return thing.__module__.partition(".")[0] not in _LIBRARIES


class Attributes:
    def __init__(self, model: nn.Module, callbacks: Iterable[object], others: Iterable[object], known: Any) -> None:
        """`others` have only their public attributes followed. `known` are objects that are saved anyway."""
        self._model, self._known = model, {*map(id, (*known, *model.modules()))}
        self._callbacks, self._others = list(callbacks), list(others)
        self._at_start = {key: _outline(self._state_of(value)) for key, value in self._all()}

    def saved(self) -> dict[str, Any]:
        changed = {}
        for key, value in self._all():
            state = self._state_of(value)
            if (outline := _outline(state)) is not None and outline != self._at_start.get(key):
                changed[key] = _Saved(state, state is not value, any(not each.is_cpu for each in tensors_in(state)))
        return {"changed": changed, "is_trained": [each.requires_grad for each in self._model.parameters()]}

    def restore(self, saved: dict[str, Any]) -> None:
        owners = dict(self._owners())
        for parameter, is_trained in zip(self._model.parameters(), saved["is_trained"], strict=True):
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)
        for (place, name), (state, is_state_dict, is_on_device) in saved["changed"].items():
            if (owner := owners.get(place)) is None:
                raise RuntimeError(f"isoshard: the snapshot has the state of {place}, which the script now lacks.")
            value: Any = map_tensors(functools.partial(Tensor.to, device=self._device), state) if is_on_device else state
            own = getattr(owner, name, None)
            if is_state_dict and own is None:
                raise RuntimeError(f"isoshard: the snapshot has the state of '{name}' in {place}. Make it in __init__.")
            if is_state_dict:
                own.load_state_dict(value)  # type: ignore[union-attr]
            elif isinstance(own, list | dict) and isinstance(state, type(own)):  # The script may hold it elsewhere too.
                own.clear()
                own.update(value) if isinstance(own, dict) else own.extend(value)
            else:
                setattr(owner, name, value)

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters()).device

    def _owners(self) -> Iterator[tuple[str, Any]]:
        for kind, owners in (("callback", self._callbacks), ("object", self._others)):
            yield from ((f"{kind} {number}, {type(each).__name__}", each) for number, each in enumerate(owners))
        yield from ((f"module {number}", each) for number, each in enumerate(self._model.modules()))

    def _all(self) -> Iterator[tuple[tuple[str, str], Any]]:
        """A module's other attributes are mostly what a forward has left there, which is one rank's."""
        for place, owner in self._owners():
            values = getattr(owner, "__dict__", {})
            if not place.startswith("callback"):
                values = {name: value for name, value in values.items() if not name.startswith("_")}
            if place.startswith("module"):
                values = {name: v for name, v in values.items() if isinstance(v, _SCALARS)} | unsaved_buffers(owner)
            yield from (((place, name), value) for name, value in values.items())

    def _state_of(self, value: Any) -> Any:
        has_state = all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
        return value.state_dict() if has_state and id(value) not in self._known else value


def _outline(value: Any, depth: int = 0) -> object:
    """It changes when the value does. It is `None` unless the value is plain data."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, Tensor):
        return None if isinstance(value, nn.Parameter) else _fingerprint(value)
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else hash(value.tobytes())
    if isinstance(value, dict | list | tuple | set | deque) and depth < _DEEPEST:
        parts = [_outline(each, depth + 1) for each in (value.items() if isinstance(value, dict) else value)]
        return None if None in parts else parts
    return None


def _fingerprint(tensor: Tensor) -> object:
    """A shard always counts as changed, since all ranks must agree on which are saved."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta:
        return object()
    return tensor.shape, int(_C.fingerprint(tensor.detach()))
