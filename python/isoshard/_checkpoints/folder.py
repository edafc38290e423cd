"""Replaces one checkpoint with another in the same folder, so that there is a whole one at every moment.

A checkpoint is `.metadata` and the data files that it names. Each save gives its data files new names, so the old
checkpoint is untouched until one rename replaces `.metadata`. The new manifest waits under another name until then,
and whichever manifest describes the `.metadata` that is there is the one in force.

Other jobs may use the folder too. Each save is written in a staging folder of its own, and they take turns to switch. A
manifest that is no longer in force is *retired*: its files go once no load holds a lock on it. No other file is
removed.
"""

import contextlib
import errno
import math
import os
import pickle
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from torch.distributed.checkpoint.metadata import Metadata

from .._compat.torch_internals import data_file_sizes, rename_data_files
from . import locks, manifest
from .manifest import Checksum, Manifest

METADATA = ".metadata"
MANIFEST = "isoshard-manifest.json"
_NEXT_MANIFEST = "isoshard-manifest.next.json"
_RETIRED = ".isoshard-retired"
_STAGING = ".isoshard-staging"
_LOCK = ".isoshard-lock"
_DATA_SUFFIX = ".distcp"

# Where there are no locks, a staging folder that is this many seconds old is taken for a dead save's.
_LONGEST_SAVE = 24 * 3600


def local_path(path: str | os.PathLike[str]) -> Path:
    # `Path` turns two slashes into one.
    if re.match(r"[A-Za-z][\w+.-]+:+(\w+:+)*/", os.fspath(path)):
        raise RuntimeError(
            f"isoshard: {os.fspath(path)} is a URL, and a checkpoint must be in a folder. Give the path of one that is "
            "mounted on every host."
        )
    return Path(path)


def manifest_in_force(folder: Path) -> Path | None:
    """`None` for a checkpoint that stock PyTorch wrote."""
    file = folder / (_NEXT_MANIFEST if _describes_metadata(folder / _NEXT_MANIFEST) else MANIFEST)
    return file if file.exists() else None


def stamp(folder: Path) -> list[tuple[int, int] | None]:
    """It changes at each step of a switch."""

    def identity(name: str) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            return status.st_ino, status.st_mtime_ns
        return None

    return [identity(name) for name in (METADATA, MANIFEST, _NEXT_MANIFEST)]


def read_index(folder: Path) -> Metadata | None:
    """Of the checkpoint that a save is about to replace. `None` if there is none, or it is damaged."""
    with contextlib.suppress(Exception):
        index: Metadata = pickle.loads((folder / METADATA).read_bytes())
        data_file_sizes(index)
        return index
    return None


def turn(folder: Path) -> contextlib.AbstractContextManager[None]:
    return locks.turn(folder / _LOCK)


class Staging:
    """An empty folder to write a checkpoint in. Its lock tells other jobs that it is not a dead save's."""

    def __init__(self, folder: Path, save_name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{_STAGING}-{save_name}-{secrets.token_hex(6)}"
        with turn(folder):
            _tidy(folder)
            self.path.mkdir()
            self._lock = locks.Lock(self.path / _LOCK, creates=True)

    def discard(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


def sealed_stagings(folder: Path, save_name: str) -> list[Path]:
    return [file.parent for file in folder.glob(f"{_STAGING}-{save_name}-*/{MANIFEST}")]


def data_files_in(staging: Path, stem: str = "*") -> list[Path]:
    return sorted(staging.glob(stem + _DATA_SUFFIX))


def seal(staging: Path, index: Metadata, checksums: Manifest) -> None:
    """Makes the staging folder a checkpoint, whose data files have names that no other's have."""
    generation = secrets.token_hex(6)
    new_names = {name: f"{Path(name).stem}.{generation}{_DATA_SUFFIX}" for name in checksums}
    for name, new_name in new_names.items():
        os.replace(staging / name, staging / new_name)
    rename_data_files(index, new_names)
    _describe(staging, index, {new_names[name]: checksums[name] for name in checksums})


def _describe(place: Path, index: Metadata, data_files: Manifest) -> None:
    _write_durably(place / METADATA, pickle.dumps(index))
    _write_durably(place / _NEXT_MANIFEST, manifest.encode({METADATA: Checksum.of(place / METADATA)} | data_files))
    os.replace(place / _NEXT_MANIFEST, place / MANIFEST)


def commit(folder: Path, staging: Path) -> None:
    """Call it during a turn."""
    _switch(folder, staging, [staging])


def commit_merged(folder: Path, staging: Path, index: Metadata, sources: list[Path]) -> None:
    """Call it during a turn. `index` names files of these sealed staging folders, or of the folder itself."""
    _tidy(folder)
    known = {name: checksum for source in sources for name, checksum in manifest.read(source / MANIFEST).items()}
    merged = staging / "merged"
    merged.mkdir(exist_ok=True)
    _describe(merged, index, {name: known[name] for name in data_file_sizes(index)})
    _switch(folder, merged, [source for source in sources if source != folder])


def _switch(folder: Path, described_in: Path, stagings: list[Path]) -> None:
    _tidy(folder)
    stock_index = None if _describes_metadata(folder / MANIFEST) else read_index(folder)
    contents = manifest.read(described_in / MANIFEST)
    # First, so that whatever a kill leaves in the folder is listed.
    os.replace(described_in / MANIFEST, folder / _NEXT_MANIFEST)
    for file in (file for staging in stagings for file in data_files_in(staging) if file.name in contents):
        os.replace(file, folder / file.name)
    flush(folder)
    os.replace(described_in / METADATA, folder / METADATA)
    flush(folder)

    # The new checkpoint is in force. Whatever fails from here on, the next save tidies up.
    with contextlib.suppress(OSError):
        _tidy(folder)
        _remove_data_files(folder, data_file_sizes(stock_index) if stock_index else (), contents)
        flush(folder.parent)


def _tidy(folder: Path) -> None:
    """Finishes or undoes an interrupted switch, and removes what no one needs."""
    if _describes_metadata(folder / _NEXT_MANIFEST):
        _retire(folder / MANIFEST)
        os.replace(folder / _NEXT_MANIFEST, folder / MANIFEST)
    _retire(folder / _NEXT_MANIFEST)
    in_force = _files_listed_in(folder / MANIFEST)
    for retired in folder.glob(f"{_RETIRED}-*"):
        if _is_unused(retired):
            _remove_data_files(folder, _files_listed_in(retired), in_force)
            retired.unlink()
    for staging in folder.glob(f"{_STAGING}*"):
        if _is_unused(staging / _LOCK, _LONGEST_SAVE):
            shutil.rmtree(staging, ignore_errors=True)


def _is_unused(file: Path, age_without_locks: float = -math.inf) -> bool:
    try:
        lock = locks.Lock(file)
        return lock.is_held and (lock.is_real or locks.age_of(file) > age_without_locks)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _retire(file: Path) -> None:
    if file.exists():
        os.replace(file, file.with_name(f"{_RETIRED}-{secrets.token_hex(6)}.json"))


def _files_listed_in(file: Path) -> Manifest:
    """A damaged checkpoint must not stand in the way of a good one."""
    try:
        return manifest.read(file)
    except (FileNotFoundError, RuntimeError):
        return {}


def _describes_metadata(file: Path) -> bool:
    listed, metadata = _files_listed_in(file), file.with_name(METADATA)
    return bool(listed) and metadata.exists() and listed[METADATA] == Checksum.of(metadata)


def _remove_data_files(folder: Path, names: Iterable[str], in_force: Manifest) -> None:
    for name in names:
        if name not in in_force and name.endswith(_DATA_SUFFIX) and Path(name).name == name:
            (folder / name).unlink(missing_ok=True)


def _write_durably(file: Path, content: bytes) -> None:
    file.write_bytes(content)
    flush(file)


def flush(path: Path) -> None:
    """Some network and FUSE file systems cannot. A failure of the disk itself is still an error."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        cannot = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP}
        if error.errno not in cannot | ({errno.EACCES, errno.EPERM, errno.EBADF} if path.is_dir() else set()):
            raise
