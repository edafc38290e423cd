"""Opens the files that people keep gradients and weights in, each through its own library.

A file's kind is told from its first bytes, not from its name.
"""

import functools
import gc
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from .._checkpoints.reader import Reader
from .._checkpoints.storage.home import MANIFEST, METADATA
from .._checkpoints.storage.manifest import Damaged
from .._compat.torch_internals import is_state_dict, is_wrapper, local_of
from .._runtime.ranks import Ranks
from .runs import Read, Run

MOST_TENSORS = 1_000_000
DEEPEST_NESTING = 32
LARGEST_INDEX = 256 << 20
# Pages of a mapped file count as memory until it is closed, so it is opened anew after this many bytes.
_MAPPED_BYTES = 8 << 20
_SECTIONS = ("gradients", "grads", "model", "model_state_dict", "state_dict")


def open_run(path: Path) -> Run:
    with _blaming(path):
        run = _open_folder(path) if path.is_dir() else _open_file(path, may_be_index=True)
        if not run.tensors:
            raise RuntimeError("it holds no tensor. Save a dictionary from names to tensors")
    run.label = str(path)
    run.use_plain_names()
    return run


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Each library has its own exceptions for a damaged file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        reason = (error.strerror if isinstance(error, OSError) else None) or str(error) or repr(error)
        if reason.startswith("isoshard: "):
            raise
        fix = (
            ""
            if type(error) in (RuntimeError, Damaged) and ". " in reason
            else ". Check the path, or save the file again"
        )
        raise RuntimeError(f"isoshard: cannot read {path}: {reason.rstrip('.')}{fix}.") from error


def _guarded(path: Path, read: Callable[..., Tensor | None], *arguments: object) -> Read:
    def guarded() -> Tensor | None:
        with _blaming(path):
            return read(*arguments)

    return guarded


def _open_folder(path: Path) -> Run:
    if (path / METADATA).exists() or (path / MANIFEST).exists():
        return _open_checkpoint(path)
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.index.json", "pytorch_model.bin"):
        # macOS adds a `._` twin to each file that it archives.
        files = sorted(file for file in path.glob(pattern) if not file.name.startswith("._"))
        if len(files) > 1:
            raise RuntimeError(f"it has both {files[0].name} and {files[1].name}. Name one file, or the shards' index")
        if files:
            with _blaming(files[0]):
                return _open_file(files[0], may_be_index=True)
    raise RuntimeError("the folder has no safetensors file, index or distributed checkpoint. Name the file itself")


def _open_file(path: Path, may_be_index: bool) -> Run:
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return _open_safetensors(path)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            is_torch = any(name.endswith("data.pkl") for name in archive.namelist())
        return _open_torch(path) if is_torch else _open_npz(path)
    if start.startswith(b"\x80"):
        raise RuntimeError(
            "it is a bare pickle, or in torch's format from before 1.6, and loading either can run code. If you trust "
            "it, load it and save it again with torch.save"
        )
    if start.startswith(b"version https://git-lfs"):
        raise RuntimeError("it is a Git LFS pointer. Run `git lfs pull`")
    if may_be_index and start.strip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
        return _open_index(path)
    raise ValueError("it is not safetensors, an index, a torch.save file or .npz" if start else "it is empty")


class _Mapped:
    def __init__(self, open_file: Callable[[], Any], take: Callable[[Any, str], Tensor | None]) -> None:
        self.file = functools.cache(open_file)
        self._take = take
        self._bytes_read = 0

    def read(self, key: str) -> Tensor | None:
        tensor = self._take(self.file(), key)
        self._bytes_read += 0 if tensor is None else tensor.nbytes
        if self._bytes_read > _MAPPED_BYTES:
            self._bytes_read = 0
            self.file.cache_clear()
        return tensor


def _open_safetensors(path: Path) -> Run:
    mapped = _Mapped(lambda: safe_open(path, "pt"), lambda file, key: file.get_tensor(key))
    run = Run("", {key: _guarded(path, mapped.read, key) for key in mapped.file().offset_keys()})
    run.take_metadata(mapped.file().metadata() or {})
    return run


def _open_index(path: Path) -> Run:
    if path.stat().st_size > LARGEST_INDEX:
        raise RuntimeError(f"an index may have at most {LARGEST_INDEX >> 20} MiB. Name one of its shards")
    index = json.loads(path.read_bytes())
    if not isinstance(index.get("weight_map"), dict):
        raise RuntimeError("it is JSON, but has no weight_map. Name the index of a sharded model")
    shards: dict[str, Run] = {}
    run = Run("", {})
    for key, name in index["weight_map"].items():
        if name not in shards:
            file = path.parent / name.replace("\\", "/")
            with _blaming(file):
                shards[name] = _open_file(file, may_be_index=False)
            run.ties += shards[name].ties
            run.holds_weights = shards[name].holds_weights
        if key not in shards[name].tensors:
            raise ValueError(f"it places {key!r} in {name}, which does not have it")
        run.tensors[key] = shards[name].tensors[key]
    return run


def _open_torch(path: Path) -> Run:
    run = Run("", {})
    _verify_checksums(path)
    objects = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    named = ", ".join(objects[:5]) + ", ..." * (len(objects) > 5)
    holding = f"holds objects that only running its code could load ({named})" if objects else "is damaged"

    def load() -> dict[str, Tensor | None]:
        try:
            with torch.serialization.safe_globals([(_stand_in_for(name), name) for name in objects]):
                saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (AttributeError, pickle.UnpicklingError, RuntimeError, TypeError) as error:
            if not objects and not isinstance(error, pickle.UnpicklingError):
                raise
            raise RuntimeError(f"it {holding}. Save a plain dictionary of tensors") from error
        if isinstance(saved, Mapping) and (
            key := next((k for k in _SECTIONS if isinstance(saved.get(k), Mapping)), "")
        ):
            run.notes = [f"Only the section '{key}' of {path} is compared."]
            saved = saved[key]
        run.holds_weights = is_state_dict(saved)
        return _flatten(saved)

    mapped = _Mapped(load, lambda tensors, key: _plain(key, tensors[key]))
    places = defaultdict(list)
    for key, tensor in mapped.file().items():
        run.tensors[key] = _guarded(path, mapped.read, key)
        if tensor is not None and tensor.layout == torch.strided and not is_wrapper(tensor) and tensor.numel():
            places[tensor.data_ptr(), tensor.shape, tensor.stride()].append(key)
    if objects and not run.tensors:
        raise RuntimeError(f"it {holding}. Save a plain dictionary of tensors")
    run.notes += [f"{path} {holding}. They are left out."] if objects else []
    # Gradients of a tied weight are listed once, so only a model's state shows ties.
    run.ties = list(places.values()) if run.holds_weights else []
    return run


class _Inert:
    """Takes the place of a class or a function in a pickle, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _InertMapping:
    """The same, for what may be a dictionary of another class, as a trainer's options are."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _stand_in_for(name: str) -> type:
    return type("StandIn", (_Inert if name.startswith("numpy") else _InertMapping,), {})


def _verify_checksums(path: Path) -> None:
    """Torch writes them, unless told not to, and does not read them."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                while member.CRC and file.read(1 << 20):
                    pass


def _flatten(saved: object) -> dict[str, Tensor | None]:
    tensors: dict[str, Tensor | None] = {}
    pending: list[tuple[tuple[object, ...], object]] = [((), saved)]
    for _ in range(MOST_TENSORS):
        if not pending:
            return tensors
        path, value = pending.pop()
        if len(path) > DEEPEST_NESTING:
            raise RuntimeError(f"it is nested more than {DEEPEST_NESTING} deep. Save a flat dictionary")
        if isinstance(value, Tensor | None):
            name = ".".join(map(str, path)) or "tensor"
            if tensors.setdefault(name, value) is not value:
                raise RuntimeError(f"two of its tensors are named {name!r}. Rename one")
        elif isinstance(value, Mapping | list | tuple):
            is_pairs = isinstance(value, list) and all(map(_is_named_tensor, value))
            items = value.items() if isinstance(value, Mapping) else value if is_pairs else enumerate(value)
            pending += reversed([((*path, key), item) for key, item in items])
    raise RuntimeError(f"it has more than {MOST_TENSORS} values. Save a plain dictionary of tensors")


def _is_named_tensor(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _plain(key: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    tensor = local_of(tensor).detach()
    if tensor.is_meta or is_wrapper(tensor):
        raise RuntimeError(f"{key!r} has no plain values. Save it as an ordinary tensor")
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _open_npz(path: Path) -> Run:
    archive = np.load(path, allow_pickle=False)
    run = Run("", {})

    def read(key: str) -> Tensor | None:
        with archive.zip.open(f"{key}.npy") as member:
            # NumPy pickles `None` as one object, and the header is enough to tell.
            if b"'|O', 'fortran_order': False, 'shape': ()" in member.read(128):
                return None
        array = archive[key]
        if array.dtype.kind in "US":
            return None
        if array.dtype == np.dtype("V2"):
            run.notes = [f"{path} has 2-byte values of no known type, which are read as bfloat16."]
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))

    names = [name for name in archive.zip.namelist() if name.endswith(".npy") and not name.startswith("__MACOSX/")]
    run.tensors = {name[:-4]: _guarded(path, read, name[:-4]) for name in names}
    return run


def _open_checkpoint(path: Path) -> Run:
    reader = Reader(path, Ranks())
    keys = {name: key for name, key in reader.model_keys().items() if reader.tensor_info(key)}

    def read(key: str) -> Tensor:
        gc.collect(1)  # `torch.load` leaves its copies in reference cycles.
        return reader.read({key: reader.blank(key)})[key]

    holds_weights = any("model" in reader.paths[key] for key in keys.values())
    return Run("", {name: _guarded(path, read, key) for name, key in keys.items()}, holds_weights=holds_weights)
