"""Advisory locks between jobs. The system drops one when its process dies."""

import errno
import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


def patience() -> float:
    """How many seconds to wait for other processes that use a folder."""
    return float(os.environ.get("ISOSHARD_TIMEOUT") or 600)


class Lock:
    """It does not wait. Where the file system has no locks, it always succeeds."""

    def __init__(self, file: Path, *, is_shared: bool = False, creates: bool = False) -> None:
        # NFS wants a file that is open for writing for an exclusive lock.
        flags = (os.O_RDONLY if is_shared else os.O_RDWR) | (os.O_CREAT if creates else 0)
        self.descriptor = os.open(file, flags, 0o666)
        self.release = weakref.finalize(self, os.close, self.descriptor)
        try:
            fcntl.flock(self.descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            self.is_held = True
        except OSError as error:
            self.is_held = error.errno in _UNSUPPORTED

    def is_on(self, file: Path) -> bool:
        try:
            return self.is_held and os.path.samestat(os.fstat(self.descriptor), file.stat())
        except FileNotFoundError:
            return False


@contextmanager
def turn(file: Path) -> Iterator[None]:
    """One process at a time. The file is there only meanwhile."""
    deadline = time.monotonic() + patience()
    while not (lock := Lock(file, creates=True)).is_on(file):
        lock.release()
        if time.monotonic() > deadline:
            raise RuntimeError(f"another job has held {file} for {patience():g} s. End it, or use another folder.")
        time.sleep(0.01)
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
        lock.release()
