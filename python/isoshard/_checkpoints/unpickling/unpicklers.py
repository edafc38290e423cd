"""A careful unpickler for any value, and a fast one for indexes, which can have millions of entries."""

import _compat_pickle
import contextlib
import enum
import functools
import io
import pickle
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

from ..._torch.checkpoint_index import INDEX_CLASSES
from ..._torch.internals import torch_globals, unpickle_archive
from . import allowed
from .allowed import ForbiddenName

# Gives the object that takes the place of a module and a name, or `None`.
Own = Callable[[str, str], Any]


def load_archive(stream: IO[bytes], device: str | None, weights_only: bool, own: Own = lambda *_: None) -> Any:
    """Reads what `torch.save` wrote."""
    unpickler = _unpickler_with(own, weights_only)
    if weights_only:
        return unpickle_archive(stream, device, unpickler)
    return torch.load(stream, device, SimpleNamespace(Unpickler=unpickler, __name__="pickle"), weights_only=False)


def load_index(content: bytes, weights_only: bool = True, also: Iterable[type] = ()) -> Any:
    """Reads a plain pickle of torch's index classes, and of the dataclasses and named tuples in `also`."""
    others = {(kind.__module__, kind.__name__): kind for kind in also}

    def own(module: str, name: str) -> type | None:
        return INDEX_CLASSES.get(name) if module.startswith("torch.distributed.") else others.get((module, name))

    with contextlib.suppress(ForbiddenName):
        return _IndexUnpickler(content, own).load()
    return _unpickler_with(own, weights_only)(io.BytesIO(content)).load()


def _unpickler_with(own: Own, weights_only: bool) -> type:
    class Unpickler(_CarefulUnpickler if weights_only else pickle.Unpickler):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            module = allowed.present_name_of(module)
            return own(module, name) or super().find_class(module, name)

    return Unpickler


class _CarefulUnpickler(pickle._Unpickler):
    """Python's slower one, since only that lets us see what a pickle sets attributes on."""

    stack: list[Any]
    memo: dict[int, Any]

    def __init__(self, stream: IO[bytes], **_: object) -> None:
        super().__init__(stream, encoding="utf-8")
        self._dtype_slots: dict[int, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        # `torch.save` writes Python 2's names.
        modern = _compat_pickle.NAME_MAPPING.get((module, name))
        return allowed.find(*modern or (_compat_pickle.IMPORT_MAPPING.get(module, module), name))

    def _call(self) -> None:
        pickle._Unpickler.dispatch[pickle.REDUCE[0]](self)  # type: ignore[arg-type]
        if isinstance(self.stack[-1], np.dtype):
            self._dtype_slots[id(self.stack[-1])] = len(self.memo)

    def _set_state(self) -> None:
        target = self.stack[-2]
        if isinstance(target, type | enum.Enum) or hasattr(type(target), "__get__"):  # The whole process shares it.
            raise ForbiddenName(f"a change to {target!r}")
        if not isinstance(target, np.dtype):
            pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]
            return
        self.stack[-1] = dtype = _dtype_with(target, self.stack.pop())
        if self.memo.get(slot := self._dtype_slots.get(id(target), -1)) is target:
            self.memo[slot] = dtype

    dispatch = pickle._Unpickler.dispatch | {pickle.REDUCE[0]: _call, pickle.BUILD[0]: _set_state}  # type: ignore


def _dtype_with(blank: np.dtype, state: Any) -> np.dtype:
    """A new one, which NumPy has checked. A forged state could pass an array's bytes off as objects."""
    described = np.dtype(blank.str, copy=True)
    described.__setstate__(state)  # type: ignore[attr-defined]
    if described.names is None:
        return np.dtype(described.subdtype or described.str)
    formats, offsets = ([described.fields[name][part] for name in described.names] for part in (0, 1))  # type: ignore
    layout = {"names": described.names, "formats": formats, "offsets": offsets, "itemsize": described.itemsize}
    return np.dtype(layout)  # type: ignore[call-overload, no-any-return]


class _IndexUnpickler(pickle.Unpickler):
    """It cannot stop a pickle from setting attributes on a class or a function, so it hands out throwaway ones."""

    def __init__(self, content: bytes, own: Own) -> None:
        super().__init__(io.BytesIO(content))
        self._own = own

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if (kind := self._own(module, name)) is not None:
            members = dict(getattr(kind, "__members__", {}))
            return type(name, (), {"__new__": lambda _, *values: kind.__new__(kind, *values), "members": members})
        if full_name == "builtins.getattr":
            return functools.partial(_member_of)
        if name == "_get_layout" and full_name in torch_globals():
            return functools.partial(torch_globals()[full_name])
        if module.startswith("pathlib") and name.endswith("Path"):  # Where stock PyTorch saved it.
            return lambda *parts: str(PurePosixPath(*parts))
        if (found := torch_globals().get(full_name)) is torch.Size or isinstance(found, torch.dtype):
            return found
        raise ForbiddenName(full_name)


def _member_of(owner: Any, name: str) -> Any:
    try:
        return owner.members[name]
    except (AttributeError, KeyError):
        raise ForbiddenName("builtins.getattr") from None
