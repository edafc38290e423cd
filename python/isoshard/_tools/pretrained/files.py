"""The tensors in a model's safetensors files, any part of which can be read alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from . import hub

Box = tuple[slice, ...]

_MOST_MAPPED_BYTES = 16 << 20


@dataclass(frozen=True)
class Source:
    """A tensor that is read when it is needed."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Box], Tensor]

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def to(self, dtype: torch.dtype) -> "Source":
        return Source(self.shape, dtype, lambda box: self.read(box).to(dtype))

    @property
    def bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Files:
    def __init__(self, path: Path) -> None:
        """`path` is a folder, an index, or one file."""
        self.folder = path if path.is_dir() else path.parent
        self.sources: dict[str, Source] = {}
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        entry = _entry_of(path) if path.is_dir() else path
        places = hub.shards_listed_in(entry) if entry.suffix == ".json" else None
        for name in dict.fromkeys(places.values()) if places is not None else [entry.name]:
            file = self.folder / name
            for key in self._opened(file).keys():  # noqa: SIM118
                if places is None or places.get(key) == name:
                    self.sources[key] = self._source(file, key)
            self._open.clear()
        if places is not None and (absent := places.keys() - self.sources.keys()):
            key = min(absent)
            raise RuntimeError(f"{entry} places '{key}' in {places[key]}, which lacks it. Download or save it again.")
        largest = max((source.bytes for source in self.sources.values()), default=0)
        self.block_bytes = max(1 << 16, min(_MOST_MAPPED_BYTES, largest // 8))
        """How much to read at a time."""

    def _opened(self, file: Path) -> Any:
        if file not in self._open:
            try:
                self._open[file] = safe_open(file, "pt")
            except (OSError, SafetensorError) as error:
                raise RuntimeError(
                    f"{file} cannot be read as safetensors ({error}). Download or save it again. In a clone, run "
                    "`git lfs pull`."
                ) from error
        return self._open[file]

    def _source(self, file: Path, key: str) -> Source:
        def read(box: Box) -> Tensor:
            # Pages of a mapped file count as memory until it is closed.
            if self._mapped_bytes >= self.block_bytes:
                self._open.clear()
                self._mapped_bytes = 0
            self._mapped_bytes += math.prod([box[0].stop - box[0].start, *shape[1:]]) * dtype.itemsize if box else 0
            return values_in(box)

        def values_in(box: Box) -> Tensor:
            with torch.device("cpu"):
                opened = self._opened(file)
                return opened.get_slice(key)[box] if box and shape.numel() else opened.get_tensor(key)  # type: ignore

        shape = torch.Size(self._opened(file).get_slice(key).get_shape())
        dtype = values_in((slice(0, 0),) if shape else ()).dtype
        return Source(shape, dtype, read)


def _entry_of(folder: Path) -> Path:
    if (folder / hub.ADAPTER_CONFIG).exists() and not any((folder / n).exists() for n in (hub.WEIGHTS, hub.INDEX)):
        raise RuntimeError(f"{folder} holds a PEFT adapter. Give the folder or the name of its base model.")
    if entry := hub.entry_in(folder):
        return entry
    raise RuntimeError(
        f"{folder} has no safetensors file. Read a distributed checkpoint with isoshard.load, and convert other "
        "weights with from_pretrained and save_pretrained."
    )
