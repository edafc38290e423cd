"""Advisory locks between jobs. The system drops one when its process dies."""

import errno
import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

from ... import _C

_USUAL_TIMEOUT = timedelta(minutes=10)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_LONGEST_TURN = 300  # Seconds.


def timeout_seconds() -> float:
    """How many seconds to wait for other processes that use a folder."""
    return (_C.settings_from_environment()["timeout"] or _USUAL_TIMEOUT).total_seconds()


class Lock:
    """It does not wait. Where the file system has no locks, it succeeds and is not `is_real`."""

    def __init__(self, file: Path, *, is_shared: bool = False, creates: bool = False) -> None:
        # NFS wants a file that is open for writing for an exclusive lock.
        flags = (os.O_RDONLY if is_shared else os.O_RDWR) | (os.O_CREAT if creates else 0)
        self.descriptor = os.open(file, flags, 0o666)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        try:
            fcntl.flock(self.descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            self.is_held = self.is_real = True
        except OSError as error:
            self.is_held, self.is_real = error.errno in _UNSUPPORTED, False

    def is_on(self, file: Path) -> bool:
        try:
            return self.is_held and os.path.samestat(os.fstat(self.descriptor), file.stat())
        except FileNotFoundError:
            return False


def age_of(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0


@contextmanager
def turn(file: Path) -> Iterator[None]:
    """One process at a time. The file is there only meanwhile."""
    waits = pauses(file)
    while not (lock := Lock(file, creates=True)).is_on(file):
        lock.close()
        next(waits)
    try:
        with nullcontext() if lock.is_real else _turn_by_folder(file.with_name(f"{file.name}.held")):
            yield
    finally:
        file.unlink(missing_ok=True)
        lock.close()


@contextmanager
def _turn_by_folder(marker: Path) -> Iterator[None]:
    """Only one process can make a folder, on any file system. A dead process's stays, until it is clearly too old."""
    for _ in pauses(marker):
        with suppress(FileExistsError):
            marker.mkdir()
            break
        if age_of(marker) > _LONGEST_TURN:
            with suppress(FileNotFoundError):
                marker.rmdir()
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            marker.rmdir()


def pauses(file: object) -> Iterator[None]:
    deadline = time.monotonic() + timeout_seconds()
    while time.monotonic() < deadline:
        time.sleep(0.01)
        yield
    raise RuntimeError(f"another job has held {file} for {timeout_seconds():g} s. End it, or use another folder.")
