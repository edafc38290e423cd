"""What a checkpoint's pickle may name. It can call each of these with any arguments, so none may act on them."""

import dataclasses
import enum
import importlib
import importlib.util
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch.distributed.fsdp import OffloadPolicy
from torch.utils.data import Sampler

from ..._torch.internals import registered_globals, torch_globals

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


def present_name_of(module: str) -> str:
    """A pickle names a class by the module that it had when it was written."""
    return re.sub(r"(?<=^isoshard\.)\w+", lambda match: _MOVED.get(match[0], match[0]), module)


class ForbiddenName(pickle.UnpicklingError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"holds {name}, and loading that could run code. If you trust the checkpoint, pass weights_only=False to "
            "load or load_latest. To compare or export it, save it again without that object."
        )


def find(module: str, name: str) -> Any:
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
