"""Opens the files that people keep gradients and weights in, each through its own library.

A file's kind is told from its first bytes, not from its name.
"""

import functools
import os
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

from ..._checkpoints.reader import Reader
from ..._checkpoints.reading import verify_checksums
from ..._checkpoints.storage.locations import Location, Remote, locate
from ..._checkpoints.storage.manifest import Damaged
from ..._torch.internals import is_state_dict, is_wrapper, local_of
from ..._wrap.runtime.ranks import Ranks
from ..pretrained import hub, merging, saved_form
from ..pretrained.stored import Stored, is_checkpoint, model_within
from ..pretrained.transformers_weights import ties_of, unsaved_names
from .runs import Run

MOST_TENSORS = 1_000_000
DEEPEST_NESTING = 32
# Pages of a mapped file count as memory until it is closed, so it is opened anew after this many bytes.
_MAPPED_BYTES = 8 << 20
_SECTIONS = ("gradients", "grads", "model", "model_state_dict", "state_dict")


def open_run(given: str | os.PathLike[str]) -> Run:
    path = locate(given)
    with _blaming(path):
        found = model_within(path)
        if isinstance(found, Remote) or is_checkpoint(found):
            run = _open_checkpoint(found)
        else:
            run = _open_folder(found) if found.is_dir() else _open_file(found, may_be_index=True)
            config = (found if found.is_dir() else found.parent) / hub.CONFIG
            run.config = config if config.is_file() else None
        if found != path:
            run.notes.append(f"{path} is read as {found}.")
        if not run.tensors:
            raise RuntimeError("it holds no tensor. Save a dictionary from names to tensors")
    run.label = str(path)
    run.use_plain_names()
    return run


def follow_file_names(runs: list[Run]) -> None:
    """A checkpoint has the names of the `state_dict`. Beside a model's files it takes theirs, as an export would."""
    if files := next((run for run in runs if run.holds_weights and run.stored is None), None):
        for run in runs:
            if run.stored is not None and not merging.adapted_name(list(run.tensors)):
                _take_file_names(run, run.stored, files)


def _take_file_names(run: Run, stored: Stored, files: Run) -> None:
    names = files.tensors.keys()
    # What `save_pretrained` wrote can have another layout under the same names.
    if files.config is None and names <= stored.tensors.keys():
        return
    try:
        if stored.config is None and files.config is not None:
            stored.config = hub.read_json(files.config)
        if (skeleton := saved_form.skeleton_of(stored, limits_memory=False)) is None:
            return
        left_out = set(unsaved_names(skeleton)) - names
        tensors = {name: source for name, source in stored.tensors.items() if name not in left_out}
        tensors = saved_form.with_file_names(tensors, skeleton, names)
    except RuntimeError as error:  # Each name that does not match is then a finding.
        run.notes.append(str(error).removeprefix("isoshard: "))
        return
    run.tensors = {name: _blaming(stored.path)(source.whole) for name, source in tensors.items()}
    renamed = {id(source): name for name, source in tensors.items()}
    ties = run.ties or [[kept, copy] for copy, kept in ties_of(skeleton).items()]
    run.ties = [[renamed.get(id(stored.tensors.get(name)), name) for name in tie] for tie in ties]


@contextmanager
def _blaming(path: Location) -> Iterator[None]:
    """Each library has its own exceptions for a damaged file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        reason = (error.strerror if isinstance(error, OSError) else None) or str(error) or repr(error)
        if reason.startswith("isoshard: "):
            raise
        has_fix = type(error) in (RuntimeError, Damaged) and ". " in reason
        fix = "" if has_fix else ". Check the path, or save the file again"
        raise RuntimeError(f"isoshard: cannot read {path}: {reason.rstrip('.')}{fix}.") from error


def _open_folder(path: Path) -> Run:
    if (entry := hub.entry_in(path, "*.index.json", "pytorch_model.bin")) is None:
        raise RuntimeError("the folder has no safetensors file, index or distributed checkpoint. Name the file itself")
    with _blaming(entry):
        return _open_file(entry, may_be_index=True)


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
    def __init__(self, path: Path, open_file: Callable[[], Any], take: Callable[[Any, str], Tensor | None]) -> None:
        self.file = functools.cache(open_file)
        self._path, self._take = path, take
        self._bytes_read = 0

    def read(self, key: str) -> Tensor | None:
        with _blaming(self._path):
            tensor = self._take(self.file(), key)
        self._bytes_read += 0 if tensor is None else tensor.nbytes
        if self._bytes_read > _MAPPED_BYTES:
            self._bytes_read = 0
            self.file.cache_clear()
        return tensor


def _open_safetensors(path: Path) -> Run:
    mapped = _Mapped(path, lambda: safe_open(path, "pt"), lambda file, key: file.get_tensor(key))
    run = Run("", {key: functools.partial(mapped.read, key) for key in mapped.file().offset_keys()})
    run.take_metadata(mapped.file().metadata() or {})
    return run


def _open_index(path: Path) -> Run:
    shards: dict[str, Run] = {}
    run = Run("", {})
    for key, name in hub.shards_listed_in(path).items():
        if name not in shards:
            file = path.parent / name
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
    with path.open("rb") as stream:
        verify_checksums(stream)
    objects = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    named = ", ".join(objects[:5]) + ", ..." * (len(objects) > 5)
    holding = f"holds objects that only running its code could load ({named})" if objects else "is damaged"
    inert = [(type("Inert", (_Inert if name.startswith("numpy") else _InertMapping,), {}), name) for name in objects]

    def load() -> dict[str, Tensor | None]:
        try:
            with torch.serialization.safe_globals([*inert]):
                saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (AttributeError, pickle.UnpicklingError, RuntimeError, TypeError) as error:
            if not objects and not isinstance(error, pickle.UnpicklingError):
                raise
            raise RuntimeError(f"it {holding}. Save a plain dictionary of tensors") from error
        sections = (key for key in _SECTIONS if isinstance(saved, Mapping) and isinstance(saved.get(key), Mapping))
        if key := next(sections, None):
            run.notes = [f"Only the section '{key}' of {path} is compared."]
            saved = saved[key]
        run.holds_weights = is_state_dict(saved)
        return _flatten(saved)

    mapped = _Mapped(path, load, lambda tensors, key: _plain(key, tensors[key]))
    places = defaultdict(list)
    for key, tensor in mapped.file().items():
        run.tensors[key] = functools.partial(mapped.read, key)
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
            are_named = (isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) for item in value)
            is_pairs = isinstance(value, list) and all(are_named)
            items = value.items() if isinstance(value, Mapping) else value if is_pairs else enumerate(value)
            pending += reversed([((*path, key), item) for key, item in items])
    raise RuntimeError(f"it has more than {MOST_TENSORS} values. Save a plain dictionary of tensors")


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

    @_blaming(path)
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
    run.tensors = {name[:-4]: functools.partial(read, name[:-4]) for name in names}
    return run


def _open_checkpoint(path: Location) -> Run:
    reader = Reader(path, Ranks())
    stored = Stored.in_checkpoint(reader)
    run = Run("", {name: _blaming(path)(source.whole) for name, source in stored.tensors.items()}, stored=stored)
    run.holds_weights = any("model" in reader.paths[key] for key in reader.model_keys().values())
    run.ties = [[kept, copy] for copy, kept in (stored.origin.ties or {}).items()]
    return run
