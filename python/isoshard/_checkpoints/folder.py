"""Replaces one checkpoint with another in the same folder, so that there is a whole one at every moment.

A checkpoint is `.metadata` and the data files that it names. Each save gives its data files new names, so the old
checkpoint is untouched until one rename replaces `.metadata`. The new manifest waits under another name until then,
and whichever manifest describes the `.metadata` that is there is the one in force.
"""

import contextlib
import os
import pickle
import secrets
import shutil
from pathlib import Path

from torch.distributed.checkpoint import FileSystemReader

from .._torch_internals import rename_data_files
from . import manifest
from .manifest import Checksum, Manifest

METADATA = ".metadata"
MANIFEST = "isoshard-manifest.json"
_NEXT_MANIFEST = "isoshard-manifest.next.json"
_STAGING = ".isoshard-staging"
_DATA_SUFFIX = ".distcp"


def manifest_in_force(folder: Path) -> Manifest | None:
    """`None` for a checkpoint that stock PyTorch wrote."""
    file = folder / (_NEXT_MANIFEST if _next_manifest_is_in_force(folder) else MANIFEST)
    return manifest.read(file) if file.exists() else None


def _next_manifest_is_in_force(folder: Path) -> bool:
    if not (folder / _NEXT_MANIFEST).exists() or not (folder / METADATA).exists():
        return False
    return manifest.read(folder / _NEXT_MANIFEST)[METADATA] == Checksum.of(folder / METADATA)


def begin(folder: Path) -> Path:
    """Tidies up after an interrupted save, and returns an empty folder to write the new checkpoint in."""
    folder.mkdir(parents=True, exist_ok=True)
    if _next_manifest_is_in_force(folder):
        os.replace(folder / _NEXT_MANIFEST, folder / MANIFEST)
    (folder / _NEXT_MANIFEST).unlink(missing_ok=True)
    discard_staged(folder)
    (folder / _STAGING).mkdir()
    return folder / _STAGING


def discard_staged(folder: Path) -> None:
    shutil.rmtree(folder / _STAGING, ignore_errors=True)


def staged_data_files(folder: Path) -> list[Path]:
    return sorted((folder / _STAGING).glob("*" + _DATA_SUFFIX))


def commit(folder: Path, checksums: Manifest) -> None:
    """`checksums` has every staged data file."""
    staging, generation = folder / _STAGING, secrets.token_hex(6)
    new_names = {name: f"{Path(name).stem}.{generation}{_DATA_SUFFIX}" for name in checksums}
    metadata = FileSystemReader(staging).read_metadata()
    rename_data_files(metadata, new_names)
    _write_durably(staging / METADATA, pickle.dumps(metadata))
    contents = {METADATA: Checksum.of(staging / METADATA)} | {new_names[name]: checksums[name] for name in checksums}
    _write_durably(staging / MANIFEST, manifest.encode(contents))

    for name, new_name in new_names.items():
        os.replace(staging / name, folder / new_name)
    os.replace(staging / MANIFEST, folder / _NEXT_MANIFEST)
    _flush(folder)
    os.replace(staging / METADATA, folder / METADATA)
    _flush(folder)

    # The new checkpoint is in force. Whatever fails from here on, the next save tidies up.
    with contextlib.suppress(OSError):
        os.replace(folder / _NEXT_MANIFEST, folder / MANIFEST)
        for file in folder.glob("__*" + _DATA_SUFFIX):
            if file.name not in contents:
                file.unlink()
        _flush(folder.parent)


def _write_durably(file: Path, content: bytes) -> None:
    file.write_bytes(content)
    _flush(file)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
