"""Rank 0 learns what the others have written, and makes the index of it.

Receipts grow with the model and only rank 0 needs them, so they pass through the staging folder. That also lets a save
end in the background, where it must not use the ranks' own channels.
"""

import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from .._torch.internals import empty_index, stored_piece
from .regions import is_covered
from .storage.locations import Location, names_in, read_all, write_whole
from .storage.locks import timeout_seconds
from .storage.manifest import Manifest, PieceChecksums
from .unpickling import load_index
from .writing import Label, Receipt


def send(staging: Location, rank: int, receipt: Receipt | str) -> None:
    """A string tells of a failure."""
    write_whole(staging / f"receipt-{rank}", pickle.dumps(receipt))


def decode(content: bytes) -> Any:
    return load_index(content, also=(Receipt, Label, PieceChecksums))


def collect(staging: Location, ranks: int, is_abandoned: threading.Event) -> list[Receipt]:
    """Those of rank 1 and later."""
    receipts: dict[int, Receipt] = {}
    last_heard = time.monotonic()
    while awaited := [rank for rank in range(1, ranks) if rank not in receipts]:
        names = set(names_in(staging))
        arrived = [rank for rank in awaited if f"receipt-{rank}" in names]
        for rank, content in zip(arrived, read_all(staging, [f"receipt-{rank}" for rank in arrived]), strict=True):
            receipts[rank] = decode(content)
            if isinstance(receipts[rank], str):
                raise RuntimeError(receipts[rank])
            last_heard = time.monotonic()
        silence = time.monotonic() - last_heard
        if not arrived and (silence > timeout_seconds() or is_abandoned.wait(min(1, 0.005 + silence / 20))):
            raise RuntimeError(
                f"rank {awaited[0]} has not written its part in {silence:.0f} s. Look for its error, or raise "
                "ISOSHARD_TIMEOUT if the storage is that slow."
            )
    return [receipts[rank] for rank in range(1, ranks)]


def index_of(receipts: Sequence[Receipt]) -> tuple[Metadata, Manifest]:
    """Where several ranks have written a piece, the index names the lowest rank's."""
    index = empty_index()
    infos, places = index.state_dict_metadata, index.storage_data
    for receipt in receipts:
        for label, offset, length in receipt.places:
            if label.key not in infos:
                index.planner_data[label.key] = label.path
                infos[label.key] = (
                    BytesStorageMetadata()
                    if label.dtype is None or label.whole_shape is None
                    else TensorStorageMetadata(TensorProperties(label.dtype), label.whole_shape, [])
                )
            info, piece = infos[label.key], MetadataIndex(label.key, label.chunk.offsets if label.chunk else None)
            if length and piece not in places:
                places[piece] = stored_piece(receipt.file, offset, length)
                if isinstance(info, TensorStorageMetadata) and label.chunk is not None:
                    info.chunks.append(label.chunk)
    for key, info in infos.items():
        if isinstance(info, TensorStorageMetadata) and not is_covered(info):
            raise RuntimeError(
                f"the {len(receipts)} ranks in this save do not hold each element of '{key}' once. Save on all the "
                "ranks that share the model, and before destroy_process_group."
            )
    used = {place.relative_path for place in places.values()}
    return index, {each.file: each.checksums for each in receipts if each.checksums and each.file in used}
