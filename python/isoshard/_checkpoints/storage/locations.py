"""Paths and fsspec URLs, with the few operations that checkpoints need on both."""

import contextlib
import errno
import glob
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from .locks import timeout_seconds

Result = TypeVar("Result")

_LONGEST_CACHE = 65  # Seconds. An NFS client trusts what it knows of a folder for up to 60.


@dataclass(frozen=True)
class Remote:
    """It has the methods of `Path` that need no rename."""

    fs: Any = field(compare=False)
    key: str

    def __truediv__(self, name: str) -> "Remote":
        return replace(self, key=f"{self.key}/{name}")

    def __str__(self) -> str:
        return str(self.fs.unstrip_protocol(self.key))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Remote":
        return replace(self, key=self.key.rpartition("/")[0])

    def speaks(self, *protocols: str) -> bool:
        own = self.fs.protocol
        return any(name in protocols for name in ([own] if isinstance(own, str) else own))

    def read_bytes(self) -> bytes:
        return bytes(self.fs.cat_file(self.key))

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            self.fs.rm_file(self.key)


Location = Path | Remote
AnyPath = str | os.PathLike[str] | Remote


def locate(path: AnyPath) -> Location:
    if isinstance(path, Remote):
        return path
    text = os.fspath(path)
    if re.match(r"[A-Za-z][\w+.-]+::", text):
        raise RuntimeError(f"isoshard: {text} is a chain of URLs, whose cache could hide a save. Give the last alone.")
    # `Path` turns two slashes into one.
    if not (url := re.fullmatch(r"([A-Za-z][\w+.-]+):/(/?)(.*)", text, re.DOTALL)):
        return local_path(text)
    scheme, slash, rest = url.groups()
    try:
        # Other processes write there too, so no listing may be remembered.
        fs, key = fsspec.url_to_fs(
            text if slash or scheme == "file" else f"{scheme}://{rest}", use_listings_cache=False
        )
    except (ImportError, ValueError) as error:
        raise RuntimeError(
            f"isoshard: fsspec cannot open {text}: {error}. Install its package, or give a folder."
        ) from error
    return Path(key) if isinstance(fs, LocalFileSystem) else Remote(fs, key.rstrip("/"))


def local_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, unless a run may lie in a folder that really has that name."""
    literal, expanded = Path(path), Path(os.path.expanduser(path))
    if expanded == literal:
        # `Path` drops the dot of `./~`, which must not be expanded later.
        return literal.absolute() if str(literal).startswith("~") else literal
    if literal.is_file() or names_in(literal):
        raise RuntimeError(
            f"isoshard: {literal} means {expanded}, but {literal.absolute()} exists, and may hold an earlier run. "
            "Move it there, or give the full path of the one that you mean."
        )
    return expanded


def full_name(location: Location) -> str:
    return str(location) if isinstance(location, Remote) else os.path.abspath(location)


def real_name(location: Location) -> str:
    return str(location) if isinstance(location, Remote) else os.path.realpath(location)


def names_in(folder: Location) -> list[str]:
    """Empty if there is no such folder."""
    try:
        found = folder.fs.ls(folder.key, detail=False) if isinstance(folder, Remote) else os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name.rstrip("/").rpartition("/")[2] for name in found)


def subfolders_in(folder: Location) -> list[str]:
    if not isinstance(folder, Remote):
        return [name for name in names_in(folder) if os.path.isdir(folder / name)]
    entries = folder.fs.ls(folder.key, detail=True)
    return sorted(entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == "directory")


def require_reachable(folder: Location) -> None:
    """A folder may be yet to be made. One that cannot be made may well be there, out of reach."""
    if isinstance(folder, Remote):
        if folder.fs.isfile(folder.key):
            raise RuntimeError(f"{folder} is a file. Give a folder.")
        if folder.speaks("s3", "gs", "abfs") and _lacks_bucket(folder):
            raise RuntimeError(f"the bucket of {folder} was not found. Check its name and the store's address.")
        return
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.exists():
        raise RuntimeError(f"{nearest} is a link to {os.readlink(nearest)}, which is not there. Mount or create that.")
    if not nearest.is_dir():
        raise RuntimeError(f"{nearest} is a file. Give a folder.")


def _lacks_bucket(folder: Remote) -> bool:
    """`exists` also says no to credentials that reach only some of a bucket. A listing tells the two apart."""
    bucket = replace(folder, key=folder.key.partition("/")[0])
    try:
        return not folder.fs.exists(bucket.key) and not names_in(bucket)
    except OSError:
        return False


def read_all(folder: Location, names: list[str]) -> Iterable[bytes]:
    """Files that another host has written. An object store gets the requests at once."""
    if not isinstance(folder, Remote) or not names:
        return (once_visible(folder, (folder / name).read_bytes) for name in names)
    contents = folder.fs.cat_ranges([(folder / name).key for name in names], [0] * len(names), [None] * len(names))
    if failure := next((content for content in contents if isinstance(content, Exception)), None):
        raise failure
    return contents  # type: ignore[no-any-return]


def remove_all(folder: Location, names: list[str]) -> None:
    """An object store gets one request, unless fsspec would take a name for a pattern."""
    if isinstance(folder, Remote) and len(names) > 1 and not glob.has_magic(f"{folder.key}{''.join(names)}"):
        with contextlib.suppress(FileNotFoundError):
            folder.fs.rm([(folder / name).key for name in names])
            return
    for name in names:
        (folder / name).unlink(missing_ok=True)


def sizes_in(folder: Location) -> dict[str, int]:
    if isinstance(folder, Remote):
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in folder.fs.ls(folder.key, detail=True)}
    sizes = {}
    for name in names_in(folder):
        with contextlib.suppress(FileNotFoundError):
            sizes[name] = (folder / name).stat().st_size
    return sizes


def open_to_read(file: Location, read_ahead: int = 1 << 20) -> IO[bytes]:
    if isinstance(file, Remote):
        return file.fs.open(file.key, "rb", block_size=read_ahead)  # type: ignore[no-any-return]
    return file.open("rb")


def open_to_write(file: Location) -> IO[bytes]:
    return file.fs.open(file.key, "wb") if isinstance(file, Remote) else file.open("wb")


def write_whole(file: Location, content: bytes) -> None:
    """A reader finds all of it, or what was there before."""
    if isinstance(file, Remote):
        file.fs.pipe_file(file.key, content)
        return
    draft = file.with_name(f"{file.name}.draft")
    draft.write_bytes(content)
    flush(draft)
    os.replace(draft, file)


def flush(path: Location) -> None:
    """Some network and FUSE file systems cannot. A failure of the disk itself is still an error."""
    if isinstance(path, Remote):
        return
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


def once_visible(folder: Location, look: Callable[[], Result], gives_up: Callable[[], bool] = bool) -> Result:
    """Waits for what another host has seen in the folder. Until its cache expires, NFS may deny that it is there."""
    start = time.monotonic()
    while True:
        try:
            return look()
        except (FileNotFoundError, RuntimeError):
            waited = time.monotonic() - start
            if isinstance(folder, Remote) or waited > min(_LONGEST_CACHE, timeout_seconds() / 2) or gives_up():
                raise
        # Opening a folder makes the client ask the server whether it has changed.
        for each in (folder.parent.parent, folder.parent, folder):
            with contextlib.suppress(OSError), os.scandir(each):
                pass
        time.sleep(min(1, 0.01 + waited / 10))
