"""The ledger's file: lines of JSON. A header names the parameters, and each line after it is a step."""

import base64
import codecs
import contextlib
import fcntl
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ... import _C

FORMAT, VERSION = _C.LEDGER_FORMAT, _C.LEDGER_VERSION
BY_PARAMETER, BY_MICRO_BATCH = ("weights", "terms_by_parameter", "sum", "update"), ("inputs", "terms")

# A header for a million parameters fits.
_LONGEST_LINE = 128 << 20
_STEP = re.compile(rb'\{"step": ?(\d{1,18}),')
_HEADER = re.compile(rb'\{"format": ?"' + FORMAT.encode() + b'"')


@dataclass(frozen=True)
class Header:
    parameters: list[str]
    set_up: dict[str, str]
    is_reproducible: bool  # If not, a resumed run cannot know its step's number but from a ledger.


@dataclass
class Record:
    """One step. Each array is of 32-bit fingerprints."""

    step: int
    header: Header
    arrays: dict[str, np.ndarray]
    ranks: list[int]  # The data-parallel rank of each micro-batch.
    rates: list[float] = field(default_factory=list)

    def by_name(self, array: str) -> dict[str, int]:
        """It leaves out a parameter that has nothing there."""
        return {n: value for n, value in zip(self.header.parameters, self.arrays[array].tolist(), strict=True) if value}


class _Place(NamedTuple):
    header: Header
    offset: int
    offset_before: int | None  # Where the line before it starts, if that is a step.


class Reader:
    """It keeps only where each step lies. A step that was run again replaces itself and all later ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[int, _Place] = {}
        header, before = None, None
        for offset, line in self._whole_lines():
            if match := _STEP.match(line):
                if header is None:
                    raise self._no_ledger()
                while self._places and next(reversed(self._places)) >= int(match[1]):
                    self._places.popitem()
                self._places[int(match[1])], before = _Place(header, offset, before), offset
            else:
                header, before = self._header_in(line, is_first=header is None), None

    @property
    def steps(self) -> list[int]:
        return list(self._places)

    def __contains__(self, step: int) -> bool:
        return step in self._places

    def __getitem__(self, step: int) -> Record:
        header, offset, offset_before = self._places[step]
        try:
            fields = self._fields_at(offset)
            if "weights" not in fields and offset_before is not None:
                fields["weights"] = self._fields_at(offset_before)["update"]
            names = (*BY_PARAMETER, *BY_MICRO_BATCH)
            arrays = {name: np.frombuffer(base64.b64decode(fields[name], validate=True), "<u4") for name in names}
            ranks, count = [int(rank) for rank in fields["ranks"]], len(arrays["inputs"])
            lengths = {len(arrays[name]) for name in BY_PARAMETER}
            if lengths != {len(header.parameters)} or len(arrays["terms"]) != count:
                raise ValueError("its lists do not fit each other")
            ranks = [ranks[k % len(ranks)] for k in range(count)]
            return Record(step, header, arrays, ranks, [float(rate) for rate in fields["lr"]])
        except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise RuntimeError(f"step {step} of {self.path} is damaged ({error!r}). Copy the file again.") from error

    def starts_from(self, step: int, weights: dict[str, int]) -> bool:
        """The step may be the one after the last."""
        return (step in self and self[step].by_name("weights") == weights) or (
            step - 1 in self and self[step - 1].by_name("update") == weights
        )

    def steps_starting_from(self, weights: dict[str, int]) -> Iterator[int]:
        """The last may be the one after the ledger's last."""
        record = None
        for step in self._places:
            if (record := self[step]).by_name("weights") == weights:
                yield step
        if record is not None and record.by_name("update") == weights:
            yield record.step + 1

    def _fields_at(self, offset: int) -> Any:
        with self.path.open("rb") as stream:
            stream.seek(offset)
            return json.loads(stream.readline())

    def _whole_lines(self) -> Iterator[tuple[int, bytes]]:
        """A kill can cut a line short. Only the end of the file, or a new run's header, comes after that."""
        with self.path.open("rb") as stream:
            offset, torn, is_first = 0, None, True
            while raw := stream.readline(_LONGEST_LINE):
                line = raw.removeprefix(codecs.BOM_UTF8).strip()
                if len(raw) == _LONGEST_LINE or (is_first and line and not _may_begin_header(line)):
                    raise self._no_ledger()
                if line and torn is not None and not _may_begin_header(line):
                    raise RuntimeError(f"{self.path} is damaged at byte {torn}. Copy the file again.")
                if line:
                    torn, is_first = None if line.endswith(b"]}") else offset, False
                    if torn is None:
                        yield offset, line
                offset += len(raw)

    def _header_in(self, line: bytes, is_first: bool) -> Header:
        try:
            fields = json.loads(line)
            if fields["format"] == FORMAT and fields["version"] != VERSION:
                raise RuntimeError(f"{self.path} has version {fields['version']!r}. Upgrade isoshard.")
            set_up = {name: str(value) for name, value in fields["set_up"].items()}
            return Header([str(name) for name in fields["parameters"]], set_up, bool(fields["is_reproducible"]))
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            damaged = RuntimeError(f"{self.path} has a damaged line ({error!r}). Copy the file again.")
            raise self._no_ledger() if is_first else damaged from error

    def _no_ledger(self) -> RuntimeError:
        return RuntimeError(
            f"{self.path} is not a ledger. Give a file that ISOSHARD_LEDGER or isoshard.Ledger wrote, in UTF-8, or a "
            "new name to write to."
        )


def _may_begin_header(line: bytes) -> bool:
    return bool(_HEADER.match(line)) or f'{{"format":"{FORMAT}"'.encode().startswith(line)


class Writer:
    """It appends. Each step is in the file when `append` returns."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._stream: IO[bytes] = path.open("ab")
        self._last: Record | None = None

    def lock(self) -> None:
        """Call it first, and after each reading of the file: a process loses its lock when it closes that file."""
        try:
            fcntl.lockf(self._stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._stream.close()
            raise RuntimeError(f"another job is writing to {self._path}. Give each a ledger of its own.") from None
        except OSError:  # The file system has no locks.
            pass

    def append(self, record: Record) -> None:
        last, self._last = self._last, record
        if last is None and self._stream.tell():
            self._stream.write(b"\n")  # The last line may have been cut short.
        lines = []
        arrays = dict(record.arrays)
        if last is None or last.header is not record.header:
            header = record.header
            lines.append(_C.ledger_header(header.parameters, [*header.set_up.items()], header.is_reproducible))
        elif np.array_equal(last.arrays["update"], arrays["weights"]):
            del arrays["weights"]
        words = [(name, array.astype(np.uint32).tolist()) for name, array in arrays.items()]
        lines.append(_C.ledger_step(record.step, words, record.rates, record.ranks))
        self._stream.write("".join(f"{line}\n" for line in lines).encode())
        self._stream.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `append` has reported it.
            self._stream.close()
