"""Opens a checkpoint, ours or stock PyTorch's: verifies its files, and finds the model and optimizer in it."""

import os
import pickle
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from .._compat.torch_internals import data_file_sizes, stored_pieces
from .._parameters.slots import plain_name
from .._runtime.ranks import Ranks
from . import folder, locks, manifest
from .coverage import is_covered
from .manifest import Checksum, Manifest

KeyPath = tuple[str | int, ...]

# How often to start again because a save has switched checkpoints just as this one was being opened.
_ATTEMPTS = 20


class _Storage(dcp.FileSystemReader):
    """It has the index that was verified. Torch would read it again for every load, when it may be another's."""

    def __init__(self, path: Path, index: Metadata) -> None:
        super().__init__(path)
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


class Reader:
    """While it is open, no save removes the checkpoint's files."""

    def __init__(self, path: str | os.PathLike[str], ranks: Ranks) -> None:
        """Collective. When it returns, every file has been checked."""
        self.path = ranks.each(lambda: folder.local_path(path))[ranks.rank]
        self._ranks = ranks
        self._lock: locks.Lock | None = None
        self._known_whole: set[str] = set()
        for attempts_left in reversed(range(_ATTEMPTS)):
            stamp = folder.stamp(self.path)
            try:
                return self._open(stamp)
            except RuntimeError:
                self.close()
                if not attempts_left or not any(ranks.each(lambda: folder.stamp(self.path) != stamp)):  # noqa: B023
                    raise

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _open(self, stamp: object) -> None:
        ranks = self._ranks
        checksums = ranks.first(lambda: self._lock_manifest(stamp))
        seen = ranks.each(lambda: self._read_index(checksums))
        for rank, (checksum, copy) in enumerate(seen):
            if checksum != seen[0][0]:
                raise RuntimeError(
                    f"isoshard: ranks are loading different checkpoints: rank 0 from {seen[0][1][0]}, and rank {rank} "
                    f"from {copy[0]}. Give all the same one."
                )
        # Hosts may each have a copy, whose readers then share its checking.
        sharers = [rank for rank, (_, copy) in enumerate(seen) if copy == seen[ranks.rank][1]]
        share = sorted((checksums or {}).items())[sharers.index(ranks.rank) :: len(sharers)]
        ranks.each(lambda: self._parse_index(checksums))
        ranks.each(lambda: self._verify_data_files(dict(share)))

    def _verify_data_files(self, checksums: Manifest) -> None:
        for name, checksum in checksums.items():
            if name != folder.METADATA:
                manifest.verify(self.path / name, checksum)

    def _lock_manifest(self, stamp: object) -> Manifest | None:
        file = folder.manifest_in_force(self.path) if self.path.is_dir() else None
        self._lock = None if file is None else locks.Lock(file, is_shared=True)
        checksums = None if file is None else manifest.read(file)
        if folder.stamp(self.path) != stamp:
            raise RuntimeError(f"{self.path} is replaced too often to be opened. Load another checkpoint.")
        return checksums

    def _read_index(self, checksums: Manifest | None) -> tuple[Checksum, tuple[str, int]]:
        """Returns its checksum, and what tells copies of it apart."""
        file = self.path / folder.METADATA
        if checksums is not None:
            manifest.require_size(file, 0)
        elif not file.is_file():
            raise RuntimeError(f"there is no checkpoint in {self.path}: it has no {folder.METADATA}. Give the folder.")
        self._index_bytes = file.read_bytes()
        return Checksum.of_bytes(self._index_bytes), (os.path.abspath(self.path), file.stat().st_ino)

    def _parse_index(self, checksums: Manifest | None) -> None:
        content, self._index_bytes = self._index_bytes, b""
        if checksums is not None:
            manifest.verify(self.path / folder.METADATA, checksums[folder.METADATA], content)
        try:
            self._metadata: Metadata = pickle.loads(content)
            sizes = data_file_sizes(self._metadata)
        except Exception as error:
            raise RuntimeError(
                f"{self.path / folder.METADATA} is damaged, or is from a newer torch ({error!r}). "
                "Load it with the torch that saved it, or load another checkpoint."
            ) from error
        for name, size in sizes.items():
            if checksums is not None and name not in checksums:
                raise RuntimeError(f"{self.path / folder.MANIFEST} was altered: it does not list {name}. Restore it.")
            manifest.require_size(self.path / name, size if checksums is None else checksums[name].size)
            # Stock PyTorch's names have one dot, and ours two.
            if checksums is None and name.count(".") > 1:
                warnings.warn(f"isoshard: {self.path} has lost its manifest, so it cannot be verified.", stacklevel=1)
        self._storage = _Storage(self.path, self._metadata)
        nesting = self._metadata.planner_data or {}
        self.paths: dict[str, KeyPath] = {key: nesting.get(key, (key,)) for key in self._metadata.state_dict_metadata}

    def require_whole(self, key: str) -> None:
        if key in self._known_whole or (info := self.tensor_info(key)) is None:
            return
        places = [MetadataIndex(key, chunk.offsets) for chunk in info.chunks if chunk.sizes.numel()]
        if not is_covered(info) or not all(place in stored_pieces(self._metadata) for place in places):
            raise RuntimeError(
                f"the pieces of '{key}' in {self.path} do not hold each of its elements once, so not all ranks took "
                "part in its save. Load another checkpoint."
            )
        self._known_whole.add(key)

    def tensor_info(self, key: str) -> TensorStorageMetadata | None:
        info = self._metadata.state_dict_metadata[key]
        return info if isinstance(info, TensorStorageMetadata) else None

    def blank(self, key: str) -> Any:
        """Somewhere to read the whole of a value into."""
        info = self.tensor_info(key)
        return None if info is None else torch.empty(info.size, dtype=info.properties.dtype, device="cpu")

    def read(self, values: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors in place, and replaces the other values."""
        for key in values:
            self.require_whole(key)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.load(values, storage_reader=self._storage, no_dist=True)
        except dcp.CheckpointException as error:  # It is not an `Exception`, so a caller's handler would miss it.
            ((cause, _),) = error.failures.values()
            raise RuntimeError(f"{type(cause).__name__}: {cause}") from error
        return values

    def read_whole(self, keys: Mapping[KeyPath, str]) -> Any:
        """`None` if there are no keys."""
        if not keys:
            return None
        values = self.read({key: self.blank(key) for key in keys.values()})
        return nest({path: values[key] for path, key in keys.items()})

    def under(self, section: KeyPath) -> dict[KeyPath, str]:
        """The keys in a section, by their paths within it."""
        return {path[len(section) :]: key for key, path in self.paths.items() if path[: len(section)] == section}

    def optimizer_sections(self) -> list[KeyPath]:
        return sorted({path[: path.index("param_groups")] for path in self.paths.values() if "param_groups" in path})

    def model_keys(self, wanted: Collection[str] = ()) -> dict[str, str]:
        """The model's keys, by plain name. Trainers put the model at the top, under "model", or deeper."""
        sections = Counter(path[:-1] for key, path in self.paths.items() if self.tensor_info(key))
        others = [(*section, "state") for section in self.optimizer_sections()]
        others += [section for section in sections if section and str(section[0]).startswith("isoshard_")]
        candidates = [section for section in sections if not any(section[: len(other)] == other for other in others)]
        if not candidates:
            raise RuntimeError(f"the checkpoint in {self.path} holds no model.")

        def likelihood(section: KeyPath) -> tuple[bool, int, int]:
            return section[-1:] == ("model",), len(self.keys_in(section, wanted).keys() & wanted), sections[section]

        return self.keys_in(max(candidates, key=likelihood), wanted)

    def keys_in(self, section: KeyPath, wanted: Collection[str]) -> dict[str, str]:
        """By plain name."""
        keys = {plain_name(".".join(map(str, path))): key for path, key in self.under(section).items()}
        if not section:  # The model's keys lie beside other sections.
            keys = {name: key for name, key in keys.items() if len(self.paths[key]) == 1}
        has_ddp_prefix = all(name.startswith("module.") for name in keys) and not any(name in wanted for name in keys)
        return {name.removeprefix("module.") if has_ddp_prefix else name: key for name, key in keys.items()}


def nest(values: dict[Any, Any]) -> Any:
    """Rebuilds dicts and lists from values by path. An integer in a path is a place in a list."""
    if () in values:
        return values[()]
    children: dict[str | int, dict[KeyPath, Any]] = {}
    for path, value in values.items():
        children.setdefault(path[0], {})[path[1:]] = value
    if all(isinstance(step, int) for step in children):
        return [nest(children[step]) for step in sorted(children)]
    return {step: nest(child) for step, child in children.items()}
