"""Reads a checkpoint's pickles without running code from them. Nothing else unpickles what comes from storage.

There is a careful unpickler for any value, and a fast one for indexes, which can have millions of entries.
"""

import _compat_pickle
import contextlib
import dataclasses
import enum
import functools
import importlib
import importlib.util
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, NoReturn

import numpy as np
import torch
from torch.distributed.fsdp import OffloadPolicy
from torch.utils.data import Sampler

from .._torch.internals import INDEX_CLASSES, registered_globals, torch_globals, unpickle_archive

_NUMPY_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"

_PLAIN = {
    "builtins": "Ellipsis bool bytearray bytes complex dict float frozenset int list object range set slice str tuple",
    "_io": "BytesIO",
    "argparse": "Namespace",
    "array": "_array_reconstructor array",
    "collections": "defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "uuid": "SafeUUID UUID",
    torch.Generator.__module__: "Generator",
    OffloadPolicy.__module__: "CPUOffloadPolicy MixedPrecisionPolicy OffloadPolicy",
    "torch.torch_version": "TorchVersion",
    "numpy": "dtype",
    f"{_NUMPY_CORE}.multiarray": "scalar",
    f"{_NUMPY_CORE}.numeric": "_frombuffer",
    "numpy.random._generator": "Generator",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random._sfc64": "SFC64",
    "numpy.random.bit_generator": "SeedSequence SeedlessSeedSequence __pyx_unpickle_SeedSequence",
    "numpy.random.mtrand": "RandomState",
}

# Modules that Python 3.13 and NumPy 2 have renamed.
_RENAMED = {"pathlib._local": "pathlib"} | {
    f"numpy.{core}.{name}": f"{_NUMPY_CORE}.{name}" for core in ("core", "_core") for name in ("multiarray", "numeric")
}

# Where earlier releases had the modules and folders of isoshard that define classes.
_MOVED = {
    "_controls": "_wrap.api.statistics",
    "_optim": "_training.optim",
    "_policies": "_wrap.precision.policies",
    "_sampler": "_training.sampler",
    "_api": "_wrap.api",
    "_parity": "_tools.parity",
    "_precision": "_wrap.precision",
    "_reproducible": "_switch",
}


class ForbiddenName(pickle.UnpicklingError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"holds {name}, and loading that could run code. If you trust the checkpoint, pass weights_only=False to "
            "load or load_latest. To compare or export it, save it again without that object."
        )


def _find_allowed(module: str, name: str) -> Any:
    """A pickle can call whatever this returns with any arguments, so none of it may act on them."""
    module = _RENAMED.get(module, module)
    full_name = f"{module}.{name}"
    if full_name in _SUBSTITUTES:
        return _SUBSTITUTES[full_name]
    if full_name in torch_globals():
        return torch_globals()[full_name]
    if name in _PLAIN.get(module, "").split():
        return getattr(importlib.import_module(module), name)
    if module == "numpy" and _is_class(found := vars(np).get(name), np.number, np.bool_):
        return found
    package = module.partition(".")[0]
    if package == "torchao":
        _import_tensor_class(module, name)
    if package in ("isoshard", "torchao") and module in sys.modules:
        found = vars(sys.modules[module]).get(name)
        if _only_holds_values(found) and found.__module__.partition(".")[0] == package:
            return found
    # Some libraries register `getattr`, with which a pickle can reach anything.
    if (found := registered_globals().get(full_name)) is not None and module != "builtins":
        return found
    raise ForbiddenName(full_name)


def _is_class(found: object, *bases: type) -> bool:
    return isinstance(found, type) and issubclass(found, bases)


def _only_holds_values(found: Any) -> bool:
    """`Ledger`, for one, does not: making one writes a file."""
    kinds = torch.Tensor, torch.optim.Optimizer, Sampler, enum.Enum, tuple
    return _is_class(found, *kinds) or (isinstance(found, type) and dataclasses.is_dataclass(found))


def _import_tensor_class(module: str, name: str) -> None:
    """A command such as `export` has not imported torchao. Some of its modules are scripts, which must not run."""
    if module in sys.modules or not all(map(str.isidentifier, [*module.split("."), name])):
        return
    spec = importlib.util.find_spec("torchao")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'torchao'")
    place = Path(spec.origin).parents[1].joinpath(*module.split("."))
    file = place.with_suffix(".py")
    defines_it = file.is_file() and re.search(rf"^class {name}\([^)]*Tensor", file.read_text("utf-8"), re.MULTILINE)
    if defines_it or (place / "__init__.py").is_file():
        importlib.import_module(module)


def _enum_member(owner: Any, name: str) -> Any:
    """Python 3.11 pickles an enum's member as a call of `getattr`."""
    if not isinstance(owner, enum.EnumMeta) or name not in owner.__members__:
        raise ForbiddenName(f"builtins.getattr of {name!r}")
    return owner[name]


def _array_class(*_: object) -> NoReturn:
    """The real class would take any bytes for pointers to objects. NumPy's own pickles never call it."""
    raise ForbiddenName("a call of numpy.ndarray")


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "builtins.getattr": _enum_member,
    "numpy.ndarray": _array_class,
    f"{_NUMPY_CORE}.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
}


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
            # A pickle names a class by the module that it had when it was written.
            module = re.sub(r"(?<=^isoshard\.)\w+", lambda match: _MOVED.get(match[0], match[0]), module)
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
        return _find_allowed(*modern or (_compat_pickle.IMPORT_MAPPING.get(module, module), name))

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
