"""State that a script keeps in attributes of its callbacks and modules, where no trainer's checkpoint looks.

A snapshot has the attributes that have changed since training began. The others may differ between ranks, as a rank's
number does, and the restarted script sets them again.
"""

import argparse
import enum
import functools
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ... import _C
from ..._torch.internals import unsaved_buffers
from ..._torch.pytrees import map_tensors, tensors_in

_SCALARS = type(None), bool, int, float, complex, str, bytes, np.generic, enum.Enum
_DEEPEST = 16
_MOST_ITEMS = 10_000  # A longer list is probably a dataset, so only its length and its first item are followed.
_TRAINERS = "transformers", "trl", "lightning", "pytorch_lightning"
_SETTINGS = "args", "config"  # Libraries' objects that scripts change.


class _Saved(NamedTuple):
    value: Any
    is_state: bool  # Of an object that stays.
    is_on_device: bool


def is_scripts_own(thing: Any) -> bool:
    """Whether a callback's class or method is not a trainer's."""
    return _package_of(thing) not in _TRAINERS


class Attributes:
    def __init__(self, model: nn.Module, callbacks: Iterable[object], others: Iterable[object], known: Any) -> None:
        """`others` have only their public attributes followed. `known` are objects that are saved anyway."""
        self._model, self._known = model, {*map(id, (*known, *model.modules()))}
        self._roots: dict[str, list[Any]] = {
            "callback": [*callbacks],
            "object": [*others],
            "module": [*model.modules()],
        }
        self._inner: set[str] = set()  # The places of the owners that other owners hold.
        deque(self._owners(is_start=True), maxlen=0)
        self._at_start = {key: _outline(state) for key, state, _ in self._all()}
        warnings.filterwarnings("ignore", "isoshard: the buffer .* is not what it was")  # `restore` sets it.

    def saved(self) -> dict[str, Any]:
        changed = {}
        for key, state, is_state in self._all():
            if (outline := _outline(state)) is not None and outline != self._at_start.get(key):
                changed[key] = _Saved(state, is_state, any(not each.is_cpu for each in tensors_in(state)))
        return {"changed": changed, "is_trained": [each.requires_grad for each in self._model.parameters()]}

    def restore(self, saved: dict[str, Any]) -> None:
        for parameter, is_trained in zip(self._model.parameters(), saved["is_trained"], strict=True):
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)
        owners = {place: owner for place, owner, _ in self._owners()}
        to_device = functools.partial(Tensor.to, device=next(self._model.parameters()).device)
        for (place, name), (state, is_state, is_on_device) in saved["changed"].items():
            own = getattr(owners.get(place), name, None)
            accessors = _accessors_of(own)
            if place not in owners or (is_state and accessors is None):
                raise RuntimeError(
                    f"isoshard: the snapshot has the state of '{name}' in {place}, which the restarted script has not "
                    "made yet. Make it before training begins."
                )
            value: Any = map_tensors(to_device, state) if is_on_device else state
            if is_state and accessors:
                accessors[1](value)
            elif isinstance(own, list | dict) and isinstance(state, type(own)):  # The script may hold it elsewhere too.
                own.clear()
                own.update(value) if isinstance(own, dict) else own.extend(value)
            else:
                setattr(owners[place], name, value)

    def _owners(self, is_start: bool = False) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        """Each with its place and its attributes. The objects that they held at the start are owners too."""
        pending = deque(
            (f"{kind} {number} ({type(owner).__name__})", owner, kind == "callback")
            for kind, owners in self._roots.items()
            for number, owner in enumerate(owners)
        )
        seen = self._known | {id(owner) for _, owner, _ in pending}
        while pending:
            place, owner, has_private = pending.popleft()
            values = _attributes_of(owner, has_private)
            for name, value in list(values.items()):
                inner = f"{place}.{name}"
                if is_start and id(value) not in seen and _holds_state(name, value, owner):
                    self._inner.add(inner)
                if inner in self._inner and hasattr(value, "__dict__"):
                    pending.append((inner, value, name not in _SETTINGS))
                    seen.add(id(value))
                if value is not None and id(value) in seen:
                    del values[name]
            yield place, owner, values

    def _all(self) -> Iterator[tuple[tuple[str, str], Any, bool]]:
        for place, _, values in self._owners():
            for name, value in values.items():
                accessors = _accessors_of(value)
                yield (place, name), accessors[0]() if accessors else value, accessors is not None


def _package_of(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def _attributes_of(owner: Any, has_private: bool) -> dict[str, Any]:
    values = getattr(owner, "__dict__", {})
    values = {name: value for name, value in values.items() if has_private or name[0] != "_" or name == "_hparams"}
    if isinstance(owner, Dataset):  # The rest are its samples, or one rank's cache of them.
        return {name: value for name, value in values.items() if isinstance(value, _SCALARS)}
    return values | unsaved_buffers(owner) if isinstance(owner, nn.Module) else values


def _is_a_plain_object(value: Any) -> bool:
    """Whether it is an instance of a class that was not installed, such as a meter."""
    module = sys.modules.get(type(value).__module__)
    is_installed = _package_of(type(value)) in sys.stdlib_module_names or "-packages" in (
        getattr(module, "__file__", None) or ""
    )
    is_library = is_installed or _package_of(type(value)) in ("isoshard", "torch", *_TRAINERS)
    return hasattr(value, "__dict__") and (isinstance(value, SimpleNamespace | argparse.Namespace) or not is_library)


def _holds_state(name: str, value: Any, owner: Any) -> bool:
    is_from_owners_package = (
        is_scripts_own(type(owner)) and _package_of(type(value)) == _package_of(type(owner)) != "torch"
    )
    is_followed = name in _SETTINGS or is_from_owners_package or _is_a_plain_object(value)
    is_data = isinstance(value, (*_SCALARS, Tensor, dict, list, tuple, type))
    return is_followed and hasattr(value, "__dict__") and not is_data and _accessors_of(value) is None


def _accessors_of(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """For an object that gives and takes its state."""
    if all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")):
        return value.state_dict, value.load_state_dict
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    return (value.get_state, value.set_state) if isinstance(value, torch.Generator | np.random.RandomState) else None


def _outline(value: Any, depth: int = 0) -> object:
    """It changes when the value does. It is `None` unless the value is plain data."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, Tensor):  # One with a graph is what a forward has left.
        return None if isinstance(value, nn.Parameter) or value.grad_fn is not None else _fingerprint(value)
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else hash(value.tobytes())
    if depth == _DEEPEST:
        return None
    if isinstance(value, dict | list | tuple | set | deque):
        parts = []
        for item in islice(
            value.items() if isinstance(value, dict) else value, 1 if len(value) > _MOST_ITEMS else None
        ):
            if (part := _outline(item, depth + 1)) is None:
                return None
            parts.append(part)
        return len(value), parts
    return _outline(vars(value), depth + 1) if _is_a_plain_object(value) and not callable(value) else None


def _fingerprint(tensor: Tensor) -> object:
    """A shard always counts as changed, since all ranks must agree on which are saved."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta:
        return object()
    return tensor.shape, _C.fingerprint(tensor.detach())
