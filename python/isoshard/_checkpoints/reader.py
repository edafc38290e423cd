"""Opens a checkpoint, ours or stock PyTorch's: verifies its files, and finds the model and optimizer in it."""

import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from .._ranks import Ranks
from .._slots import plain_name
from .._torch_internals import data_file_sizes
from . import folder, manifest

KeyPath = tuple[str | int, ...]


class _Storage(dcp.FileSystemReader):
    """Reads the index once, where torch would for every tensor that is loaded alone."""

    _index: Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        if self._index is None:
            self._index = super().read_metadata(*args, **kwargs)
        return self._index


class Reader:
    def __init__(self, path: Path, ranks: Ranks) -> None:
        """Collective. When it returns, every file has been checked."""
        self.path = path
        self._ranks = ranks
        self._storage = _Storage(path)
        checksums = ranks.first(self._find_manifest)
        ranks.each(lambda: self._verify_share_of(checksums or {}))
        ranks.each(lambda: self._read_metadata(checksums))

    def _find_manifest(self) -> manifest.Manifest | None:
        checksums = folder.manifest_in_force(self.path) if self.path.is_dir() else None
        if checksums is None and not (self.path / folder.METADATA).is_file():
            raise RuntimeError(f"there is no checkpoint in {self.path}: it has no {folder.METADATA}. Give the folder.")
        return checksums

    def _verify_share_of(self, checksums: manifest.Manifest) -> None:
        for name in sorted(checksums)[self._ranks.rank :: self._ranks.count]:
            manifest.verify(self.path / name, checksums[name])

    def _read_metadata(self, checksums: manifest.Manifest | None) -> None:
        try:
            self._metadata: Metadata = self._storage.read_metadata()
            sizes = data_file_sizes(self._metadata)
        except Exception as error:
            raise RuntimeError(
                f"{self.path / folder.METADATA} is damaged, or is from a newer torch ({error!r}). "
                "Load it with the torch that saved it, or load another checkpoint."
            ) from error
        for name, size in sizes.items():
            if checksums is not None and name not in checksums:
                raise RuntimeError(f"{self.path / folder.MANIFEST} was altered: it does not list {name}. Restore it.")
            manifest.require_size(self.path / name, size)
            # Stock PyTorch's names have one dot, and ours two.
            if checksums is None and name.count(".") > 1:
                warnings.warn(f"isoshard: {self.path} has lost its manifest, so it cannot be verified.", stacklevel=1)
        nesting = self._metadata.planner_data or {}
        self.paths: dict[str, KeyPath] = {key: nesting.get(key, (key,)) for key in self._metadata.state_dict_metadata}

    def tensor_info(self, key: str) -> TensorStorageMetadata | None:
        info = self._metadata.state_dict_metadata[key]
        return info if isinstance(info, TensorStorageMetadata) else None

    def blank(self, key: str) -> Any:
        """Somewhere to read the whole of a value into."""
        info = self.tensor_info(key)
        return None if info is None else torch.empty(info.size, dtype=info.properties.dtype, device="cpu")

    def read(self, values: dict[str, Any]) -> dict[str, Any]:
        """Collective. Fills the tensors in place, and replaces the other values."""
        self._ranks.each(lambda: self._read_own(values))
        return values

    def _read_own(self, values: dict[str, Any]) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.load(values, storage_reader=self._storage, no_dist=True)
        except dcp.CheckpointException as error:  # It is not an `Exception`, so a caller's handler would miss it.
            ((cause, _),) = error.failures.values()
            raise RuntimeError(f"{type(cause).__name__}: {cause}") from error

    def under(self, section: KeyPath) -> dict[KeyPath, str]:
        """The keys in a section, by their paths within it."""
        return {path[len(section) :]: key for key, path in self.paths.items() if path[: len(section)] == section}

    def optimizer_sections(self) -> list[KeyPath]:
        return sorted({path[: path.index("param_groups")] for path in self.paths.values() if "param_groups" in path})

    def model_keys(self, wanted: Collection[str] = ()) -> dict[str, str]:
        """The model's keys, by plain name. Trainers put the model at the top, under "model", or deeper."""
        sections = Counter(path[:-1] for key, path in self.paths.items() if self.tensor_info(key))
        others = [(*section, "state") for section in self.optimizer_sections()]
        candidates = [section for section in sections if not any(section[: len(other)] == other for other in others)]
        if not candidates:
            raise RuntimeError(f"the checkpoint in {self.path} holds no model.")

        def keys_in(section: KeyPath) -> dict[str, str]:
            keys = {plain_name(".".join(map(str, path))): key for path, key in self.under(section).items()}
            if not section:  # The model's keys lie beside other sections.
                keys = {name: key for name, key in keys.items() if len(self.paths[key]) == 1}
            has_ddp_prefix = all(name.startswith("module.") for name in keys) and not any(n in wanted for n in keys)
            return {name.removeprefix("module.") if has_ddp_prefix else name: key for name, key in keys.items()}

        def likelihood(section: KeyPath) -> tuple[bool, int, int]:
            return section[-1:] == ("model",), len(keys_in(section).keys() & wanted), sections[section]

        return keys_in(max(candidates, key=likelihood))
