"""Writes one rank's data file, in the format of PyTorch's distributed checkpoints, and hashes it on the way.

No plan is dealt. Each rank knows which pieces are its own, and tells rank 0 afterwards where it has put them.
"""

import io
import zlib
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.tensor import DTensor

from .._torch.internals import is_wrapper
from .fingerprints import Fingerprints
from .quantized import map_parts
from .regions import Regions, is_later_replica
from .storage.locations import Location, flush, open_to_write
from .storage.manifest import PieceChecksums, piece_checksum

KeyPath = tuple[str | int, ...]

# From this size on, nothing else that `torch.save` writes can be mistaken for a tensor's values.
_LEAST_BARE_BYTES = 1 << 16


class Label(NamedTuple):
    """What a piece is. Only `key` and `path` are set for a value that is no tensor."""

    key: str
    path: KeyPath
    chunk: ChunkStorageMetadata | None = None
    whole_shape: torch.Size | None = None
    dtype: torch.dtype | None = None


@dataclass
class Piece:
    values: Tensor | bytes
    labels: list[Label]  # A tied weight has several.


@dataclass
class Receipt:
    """What a rank has written."""

    fingerprints: Fingerprints
    file: str = ""
    checksums: PieceChecksums | None = None
    places: list[tuple[Label, int, int]] = field(default_factory=list)  # With the offset and the length.


def pieces_of(values: dict[str, Any], paths: dict[str, KeyPath], ranks: int, with_plain: bool) -> list[Piece]:
    """This rank's share of a save on that many. `with_plain` says whether it has the values that are not sharded."""
    pieces: dict[object, Piece] = {}
    regions = Regions()
    for key, value in values.items():
        if not isinstance(value, Tensor):
            if with_plain:
                torch.save(value, content := io.BytesIO())
                pieces[key] = Piece(content.getvalue(), [Label(key, paths[key])])
            continue
        for region in regions.of(key, value):
            # Only a DTensor says who else holds its region.
            is_whole = not isinstance(value, DTensor) and region.chunk.sizes == region.whole_shape
            is_anothers = isinstance(value, DTensor) and value.device_mesh.size() <= ranks and is_later_replica(value)
            if (is_whole and not with_plain) or is_anothers:
                continue
            local = region.values.detach()
            piece = pieces.setdefault(_identity_of(local) or (key, region.chunk.offsets), Piece(local, []))
            piece.labels.append(Label(key, paths[key], region.chunk, region.whole_shape, local.dtype))
    return list(pieces.values())


def _identity_of(tensor: Tensor) -> object:
    if is_wrapper(tensor) or tensor.is_conj() or tensor.is_neg():
        return None
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class HostCopies:
    """Host memory for copies of the pieces. It is used again, since getting it takes longer than the copy."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def take(self, pieces: list[Piece]) -> None:
        """When it returns, the pieces no longer depend on the model. The last ones must have been written."""
        old, self._buffers, devices = self._buffers[::-1], [], set()

        def copy(tensor: Tensor) -> Tensor:
            buffer = old.pop() if old else None
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                # As inference tensors, they could not be written to in a later save.
                with torch.inference_mode(False):
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu)
            self._buffers.append(buffer)
            devices.add(tensor.device)
            return buffer.copy_(tensor.detach(), non_blocking=True)

        for piece in pieces:
            if isinstance(piece.values, Tensor):
                piece.values = map_parts(piece.values, copy)
        for device in devices:
            if device.type != "cpu":
                torch.accelerator.current_stream(device).synchronize()


def write(pieces: list[Piece], file: Location, receipt: Receipt) -> None:
    """Fills in the receipt. The file is durable when this returns."""
    checksums, size = [], 0
    with open_to_write(file) as stream:
        for piece in pieces:
            length = 0
            if isinstance(piece.values, bytes) or piece.values.numel():
                length, checksum, start = _write_piece(piece.values, stream)
                checksums.append((size, checksum, start))
            receipt.places += [(label, size, length) for label in piece.labels]
            size += length
    flush(file)
    receipt.file, receipt.checksums = file.name, PieceChecksums(size, checksums)


def _write_piece(values: Tensor | bytes, stream: IO[bytes]) -> tuple[int, int, int]:
    """Returns its length, its checksum, and where its bare values start."""
    if isinstance(values, bytes):
        tap = _Tap(stream, 0)
        tap.write(values)
    else:
        values = map_parts(values, _alone_on_host)
        is_bare = type(values) is Tensor and not values.is_quantized and values.nbytes >= _LEAST_BARE_BYTES
        torch.save(values, tap := _Tap(stream, values.nbytes if is_bare else 0))  # type: ignore[arg-type]
    if tap.failure is not None:
        raise tap.failure
    return tap.length, piece_checksum(tap.crc, tap.start), tap.start


def _alone_on_host(tensor: Tensor) -> Tensor:
    """`torch.save` writes all of a tensor's storage."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if is_wrapper(tensor) or (tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class _Tap:
    """Hashes what passes. It keeps a failure for later: `torch.save` would hide it behind a failed check."""

    def __init__(self, stream: IO[bytes], bare_bytes: int) -> None:
        self._stream, self._bare_bytes = stream, bare_bytes
        self.length = self.crc = self.start = 0
        self.failure: BaseException | None = None

    def write(self, block: bytes) -> int:
        if self.failure is None:
            try:
                self._stream.write(block)
                self.crc = zlib.crc32(block, self.crc)
            except BaseException as error:
                self.failure = error
        if self._bare_bytes and len(block) == self._bare_bytes:
            self.start = self.length
        self.length += len(block)
        return len(block)

    def flush(self) -> None:
        pass
