"""Reads the pieces that a rank needs from a checkpoint's data files, and verifies each on the way."""

import functools
import io
import math
import zipfile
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

from .._torch.internals import untransformed
from .quantized import Draft, dequantized
from .regions import Regions, is_covered, is_quantized, narrowed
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

    def read(self, values: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors in place, and replaces the other values. After a failure they hold anything."""
        self._fill(*self._plan(values), values)
        return values

    def prepare(self, values: dict[str, Any]) -> Callable[[], None]:
        """As `read`, but no tensor changes until the result is called. By then all has been verified."""
        requests, drafts = self._plan(values)
        room = math.inf if isinstance(self._folder, Remote) else MOST_HELD_BYTES
        held: list[tuple[Tensor, Tensor]] = []
        again: list[_Request] = []
        for request, piece in self._plain_pieces(requests, values, in_place=False):
            needed = request.needed_of(piece)
            if (room := room - needed.nbytes) < 0:
                again.append(request)
            else:
                held.append((request.target, needed if needed.shape == piece.shape else needed.clone()))

        def put_in_place() -> None:
            while held:
                Tensor.copy_(*held.pop())
            self._fill(again, drafts, values)

        return put_in_place

    def _fill(self, requests: list[_Request], drafts: list[Draft], values: dict[str, Any]) -> None:
        for request, piece in self._plain_pieces(requests, values, in_place=True):
            request.target.copy_(request.needed_of(piece))
        for draft in drafts:
            draft.put_in_place()

    def _plan(self, values: dict[str, Any]) -> tuple[list[_Request], list[Draft]]:
        places, requests, drafts = self._index.storage_data, [], []
        for key, value in values.items():
            info = self._index.state_dict_metadata[key]
            if not isinstance(info, TensorStorageMetadata):
                requests.append(_Request(key, places[MetadataIndex(key)]))
                continue
            stored = (MetadataIndex(key, chunk.offsets) in places for chunk in info.chunks if chunk.sizes.numel())
            if not is_covered(info) or not all(stored):
                raise RuntimeError(
                    f"the pieces of '{key}' in {self._folder} do not hold each of its elements once, so not all ranks "
                    "took part in its save. Load another checkpoint."
                )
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

    def _plain_pieces(
        self, requests: list[_Request], values: dict[str, Any], in_place: bool
    ) -> Iterator[tuple[_Request, Tensor]]:
        """Yields those that are still to be copied. The others go to `values`, to a draft, or straight in place."""
        by_file = defaultdict(list)
        for request in sorted(requests, key=lambda request: request.place.offset):
            by_file[request.place.relative_path].append(request)
        for name, own in by_file.items():
            file, span = self._folder / name, own[-1].place.offset + own[-1].place.length - own[0].place.offset
            open_file = functools.partial(open_to_read, file, min(span, _READ_AHEAD))
            try:
                with once_visible(self._folder, open_file, self._gives_up) as stream:
                    for request in own:
                        target = request.target if in_place and request.item and not request.draft else None
                        piece = self._read_verified(request, stream, target)
                        if request.item is None:
                            values[request.key] = piece
                        elif request.draft is not None:
                            request.draft.take(piece, request.item)
                        elif piece is not target:
                            yield request, piece
            except FileNotFoundError:  # In an object store, even an open file can go.
                raise Damaged.because(file, "is missing") from None

    def _read_verified(self, request: _Request, stream: IO[bytes], target: Tensor | None) -> Any:
        """The result is `target` if the piece could go straight there."""
        place, file = request.place, self._folder / request.place.relative_path
        expected, start = self._checksum_of(place, file)
        shape, dtype = request.shape, request.dtype
        if expected is None and not isinstance(file, Remote):  # A copy of its bytes is spared.
            return self._decode(_Window(stream, place.offset, place.length), request, file)  # type: ignore[arg-type]
        stream.seek(place.offset)
        if start and shape is not None and dtype is not None:
            fits = target is not None and type(target) is Tensor and target.is_cpu and target.is_contiguous()
            if target is None or not fits or target.is_conj() or (target.shape, target.dtype) != (shape, dtype):
                target = torch.empty(shape, dtype=dtype, device="cpu")
            bare = target.view(-1).view(torch.uint8).numpy()
            crc = zlib.crc32(stream.read(start))
            for offset in range(0, len(bare), _BLOCK):
                block = bare[offset : offset + _BLOCK]
                stream.readinto(block.data)  # type: ignore[attr-defined]
                crc = zlib.crc32(block.data, crc)
            content = stream.read(max(0, place.length - start - len(bare)))
        else:
            target, crc, content = None, 0, stream.read(max(0, place.length))
        is_whole = stream.tell() == place.offset + place.length
        if not is_whole or (expected is not None and piece_checksum(zlib.crc32(content, crc), start) != expected):
            raise Damaged.altered(file)
        return self._decode(io.BytesIO(content), request, file) if target is None else target

    def _decode(self, content: IO[bytes], request: _Request, file: Location) -> Any:
        stream = untransformed(content, request.place)
        if not self._listed:
            try:
                verify_checksums(stream)
            except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError):
                raise Damaged.because(file, f"was altered: '{request.key}' does not match its own checksum") from None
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


class _Window(io.RawIOBase):
    """A range of a stream, as a stream of its own."""

    def __init__(self, stream: IO[bytes], start: int, length: int) -> None:
        self._stream, self._start, self._length, self._position = stream, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._position)
        wanted = memoryview(buffer).cast("B")[: max(0, self._length - self._position)]
        count: int = self._stream.readinto(wanted)  # type: ignore[attr-defined]
        self._position += count
        return count


def verify_checksums(stream: IO[bytes]) -> None:
    """Checks an archive of `torch.save`. Torch never reads its CRC-32s, and writes 0 if told to leave them out."""
    with zipfile.ZipFile(stream) as archive:
        for member in filter(lambda member: member.CRC, archive.infolist()):
            with archive.open(member) as content:
                while content.read(1 << 20):
                    pass
    stream.seek(0)
