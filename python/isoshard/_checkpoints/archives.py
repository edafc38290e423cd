"""Checks the CRC-32s inside an archive of `torch.save`, which torch writes and never reads."""

import io
import zipfile
import zlib
from typing import IO, Any


class Window(io.RawIOBase):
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


def is_intact(stream: IO[bytes]) -> bool:
    """Torch can be told to leave the checksums out, and then writes 0."""
    try:
        with zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                if member.CRC:
                    with archive.open(member) as content:
                        while content.read(1 << 20):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError):
        return False
    stream.seek(0)
    return True
