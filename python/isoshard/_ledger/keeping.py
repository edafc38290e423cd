"""What becomes of each step's record: it is appended to the file, or checked against it."""

import sys
from pathlib import Path

from .diverging import difference_in
from .file import Reader, Record, Writer


class Appender:
    """On rank 0."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Writer | None = None
        self._next = 0

    def take(self, record: Record) -> None:
        """It numbers the record, if reproducible mode has not."""
        if self._writer is None:
            if self._path.exists():
                earlier = Reader(self._path)  # It refuses to write to any other kind of file.
                if not record.header.is_reproducible:
                    self._next = earlier.step_starting_from(record.by_name("weights")) or 0
            self._writer = Writer(self._path)
        record.step = record.step if record.header.is_reproducible else self._next
        self._next = record.step + 1
        self._writer.append(record)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Replayer:
    """On rank 0."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader: Reader | None = None
        self._last: int | None = None

    def take(self, record: Record) -> None:
        reader = self._reader = self._reader or Reader(self._path)
        if self._last is None and not record.header.is_reproducible:
            record.step = reader.step_starting_from(record.by_name("weights")) or 0
        elif not record.header.is_reproducible:
            record.step = (self._last or 0) + 1
        if record.step not in reader and self._last is None:
            raise RuntimeError(
                f"{self._path} has no step {record.step}. Resume from a checkpoint of the steps that it has."
            )
        if record.step not in reader:
            verdict = f"is not in {self._path}, and was not checked"
        elif difference := difference_in(reader[record.step], record, self._last == record.step - 1):
            raise RuntimeError(f"the replay (B) has left {self._path} (A).\n{difference.text()}")
        else:
            verdict = f"has the bits in {self._path}"
        self._last = record.step
        print(f"isoshard: step {record.step} {verdict}.", file=sys.stderr, flush=True)

    def close(self) -> None:
        pass
