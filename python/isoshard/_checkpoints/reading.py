"""Reads the pieces that a rank needs from a checkpoint's data files, and verifies each on the way."""

import io
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from .._torch.internals import stored_pieces, untransformed
from .archives import Window, is_intact
from .quantized import Draft, dequantized
from .regions import Regions, is_quantized, narrowed
from .storage.locations import Location, Remote, once_visible, open_to_read
from .storage.manifest import Damaged, Manifest, PieceChecksums, piece_checksum
from .unpickling import ForbiddenName, load_archive

# How much a rank keeps between verifying and using it. The rest is read twice, unless it comes from an object store.
MOST_HELD_BYTES = 2 << 30
_BLOCK = 1 << 20  # Hashed while it is still in the cache.
_READ_AHEAD = 32 << 20


@dataclass
class _Request:
    """One piece, and the part of a tensor that it goes to. A value that is no tensor has only the first two."""

    key: str
    place: Any
    item: ReadItem | None = None
    shape: torch.Size | None = None
    dtype: torch.dtype | None = None
    shard: Tensor | None = None
    draft: Draft | None = None

    @property
    def target(self) -> Tensor:
        assert self.shard is not None and self.item is not None
        return narrowed(self.shard.detach(), self.item.dest_offsets, self.item.lengths)

    def needed_of(self, piece: Tensor) -> Tensor:
        assert self.item is not None
        return narrowed(
            dequantized(piece) if is_quantized(piece) else piece, self.item.storage_offsets, self.item.lengths
        )


class DataFiles:
    def __init__(
        self, folder: Location, index: Metadata, listed: Manifest, gives_up: Callable[[], bool], weights_only: bool
    ) -> None:
        """`gives_up` says when there is no use in waiting for a file to appear."""
        self._folder, self._index, self._listed, self._gives_up = folder, index, listed, gives_up
        self._regions, self._weights_only = Regions(), weights_only

    def read(self, values: dict[str, Any]) -> None:
        """Fills the tensors in place, and replaces the other values. After a failure they hold anything."""
        requests, drafts = self._plan(values)
        self._fill(requests, values)
        for draft in drafts:
            draft.put_in_place()

    def prepare(self, values: dict[str, Any]) -> Callable[[], None]:
        """As `read`, but no tensor changes until the result is called. By then all has been verified."""
        requests, drafts = self._plan(values)
        room = math.inf if isinstance(self._folder, Remote) else MOST_HELD_BYTES
        held: list[tuple[Tensor, Tensor]] = []
        again: list[_Request] = []
        for request, stream in self._in_order(requests):
            piece = self._read_piece(request, stream)
            if not self._is_taken(request, piece, values):
                needed = request.needed_of(piece)
                if (room := room - needed.nbytes) < 0:
                    again.append(request)
                else:
                    held.append((request.target, needed if needed.shape == piece.shape else needed.clone()))

        def put_in_place() -> None:
            while held:
                Tensor.copy_(*held.pop())
            self._fill(again, values)
            for draft in drafts:
                draft.put_in_place()

        return put_in_place

    def _fill(self, requests: list[_Request], values: dict[str, Any]) -> None:
        for request, stream in self._in_order(requests):
            target = None if request.shard is None or request.draft else request.target
            piece = self._read_piece(request, stream, target)
            if not self._is_taken(request, piece, values) and piece is not target:
                request.target.copy_(request.needed_of(piece))

    @staticmethod
    def _is_taken(request: _Request, piece: Any, values: dict[str, Any]) -> bool:
        """Deals with what does not go straight into a tensor."""
        if request.item is None:
            values[request.key] = piece
        elif request.draft is not None:
            request.draft.take(piece, request.item)
        return request.item is None or request.draft is not None

    def _plan(self, values: dict[str, Any]) -> tuple[list[_Request], list[Draft]]:
        places, requests, drafts = stored_pieces(self._index), [], []
        for key, value in values.items():
            info = self._index.state_dict_metadata[key]
            if not isinstance(info, TensorStorageMetadata):
                requests.append(_Request(key, places[MetadataIndex(key)]))
                continue
            if not isinstance(value, Tensor):
                value = values[key] = torch.empty(info.size, dtype=info.properties.dtype, device="cpu")
            for region in self._regions.of(key, value):
                if region.whole_shape != info.size:
                    raise RuntimeError(
                        f"'{key}' has shape {list(region.whole_shape)} here and {list(info.size)} in {self._folder}."
                    )
                draft = Draft(key, region.values) if is_quantized(region.values) else None
                drafts += [draft] if draft else []
                for item in create_read_items_for_chunk_list(key, info, [region.chunk]):
                    if 0 not in item.lengths:
                        shape = info.chunks[item.storage_index.index or 0].sizes
                        place = places[item.storage_index]
                        requests.append(_Request(key, place, item, shape, info.properties.dtype, region.values, draft))
        return requests, drafts

    def _in_order(self, requests: list[_Request]) -> Iterator[tuple[_Request, IO[bytes]]]:
        by_file = defaultdict(list)
        for request in sorted(requests, key=lambda request: request.place.offset):
            by_file[request.place.relative_path].append(request)
        for name, own in by_file.items():
            span = own[-1].place.offset + own[-1].place.length - own[0].place.offset
            with self._open(self._folder / name, min(span, _READ_AHEAD)) as stream:
                for request in own:
                    yield request, stream

    def _open(self, file: Location, read_ahead: int) -> IO[bytes]:
        try:
            return once_visible(self._folder, lambda: open_to_read(file, read_ahead), self._gives_up)
        except FileNotFoundError:
            raise Damaged.because(file, "is missing") from None

    def _read_piece(self, request: _Request, stream: IO[bytes], target: Tensor | None = None) -> Any:
        """The result is `target` if the piece could go straight there."""
        try:
            return self._read_verified(request, stream, target)
        except FileNotFoundError:  # In an object store, an open file can still go.
            raise Damaged.because(self._folder / request.place.relative_path, "is missing") from None

    def _read_verified(self, request: _Request, stream: IO[bytes], target: Tensor | None) -> Any:
        place, file = request.place, self._folder / request.place.relative_path
        expected, start = self._checksum_of(place, file)
        shape, dtype = request.shape, request.dtype
        if expected is None and not isinstance(file, Remote):  # A copy of its bytes is spared.
            return self._decode(Window(stream, place.offset, place.length), request, file)  # type: ignore[arg-type]
        stream.seek(place.offset)
        if start and shape is not None and dtype is not None:
            fits = target is not None and type(target) is Tensor and target.is_cpu and target.is_contiguous()
            if target is None or not fits or target.is_conj() or (target.shape, target.dtype) != (shape, dtype):
                target = torch.empty(shape, dtype=dtype, device="cpu")
            bare = target.view(-1).view(torch.uint8).numpy()
            crc = zlib.crc32(_read(stream, start, file))
            for offset in range(0, len(bare), _BLOCK):
                block = bare[offset : offset + _BLOCK]
                _require_length(stream.readinto(block.data), len(block), file)  # type: ignore[attr-defined]
                crc = zlib.crc32(block.data, crc)
            content = _read(stream, place.length - start - len(bare), file)
        else:
            target, crc, content = None, 0, _read(stream, place.length, file)
        if expected is not None and piece_checksum(zlib.crc32(content, crc), start) != expected:
            raise Damaged.altered(file)
        return self._decode(io.BytesIO(content), request, file) if target is None else target

    def _decode(self, content: IO[bytes], request: _Request, file: Location) -> Any:
        stream = untransformed(content, request.place)
        if not self._listed and not is_intact(stream):
            raise Damaged.because(file, f"was altered: '{request.key}' does not match its own checksum")
        with explaining(f"'{request.key}' in {file}"):
            return load_archive(stream, None if request.item is None else "cpu", self._weights_only)

    def _checksum_of(self, place: Any, file: Location) -> tuple[int | None, int]:
        checksums = self._listed.get(place.relative_path)
        if not isinstance(checksums, PieceChecksums):
            return None, 0
        try:
            checksum, start = checksums.by_offset[place.offset]
            if 0 <= start < place.length and isinstance(checksum, int) and isinstance(start, int):
                return checksum, start
        except (KeyError, TypeError, ValueError):
            pass
        raise Damaged.because(file, "has a piece that its manifest does not list")


def _read(stream: IO[bytes], length: int, file: Location) -> bytes:
    content = stream.read(max(length, 0))
    _require_length(len(content), length, file)
    return content


def _require_length(found: int, expected: int, file: Location) -> None:
    if found != expected:
        raise Damaged.altered(file)


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Says what could not be unpickled, and why."""
    try:
        yield
    except FileNotFoundError:
        raise
    except ForbiddenName as error:
        raise RuntimeError(f"isoshard: {what} {error}") from None
    except Exception as error:
        raise RuntimeError(
            f"{what} cannot be read ({type(error).__name__}: {error}). Install the packages that it was saved with, "
            "or load another checkpoint."
        ) from error
