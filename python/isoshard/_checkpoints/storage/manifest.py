"""The list of a checkpoint's files, with their sizes and checksums."""

import hashlib
import json
import re
import zlib
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from ..._wrap.runtime.ranks import KnownFault
from .locations import Location, Remote, open_to_read

FORMAT, VERSION = "isoshard-manifest", 2

# Manifests once named no run. A run that resumes from such a step takes this name, and so owns the others.
UNNAMED_RUN = "unnamed"

# Real ones take about 30 bytes for each shard of each tensor.
_MOST_BYTES = 1 << 30


class Damaged(KnownFault):
    """A checkpoint's files are not what was saved."""

    @classmethod
    def because(cls, file: Location, problem: str) -> "Damaged":
        return cls(f"{file} {problem}. Restore it from a copy, or load another checkpoint.")

    @classmethod
    def altered(cls, file: Location) -> "Damaged":
        return cls.because(file, "was altered: its checksum is not the one in the manifest")


@dataclass(frozen=True)
class Checksum:
    """The checksum of a whole file: the index, or a data file of version 1."""

    size: int
    sha256: str

    @staticmethod
    def of_bytes(content: bytes) -> "Checksum":
        return Checksum(len(content), hashlib.sha256(content).hexdigest())

    @staticmethod
    def of(file: Location) -> "Checksum":
        digest, size = hashlib.sha256(), 0
        with open_to_read(file) as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
                size += len(block)
        return Checksum(size, digest.hexdigest())


@dataclass(frozen=True)
class PieceChecksums:
    """Each piece of a data file has its offset, its checksum, and where in it the bare values start, or 0."""

    size: int
    pieces: list[tuple[int, int, int]]

    @cached_property
    def by_offset(self) -> dict[int, tuple[int, int]]:
        return {offset: (checksum, start) for offset, checksum, start in self.pieces}


def piece_checksum(crc_of_bytes: int, start: int) -> int:
    """It covers `start` too, since a wrong one would give wrong values."""
    return zlib.crc32(str(start).encode(), crc_of_bytes)


Manifest = dict[str, Checksum | PieceChecksums]


def encode(manifest: Manifest, run: str | None) -> bytes:
    """`run` names the run of `Checkpoints` that is saving, if one is."""
    files = {name: {f.name: getattr(entry, f.name) for f in fields(entry)} for name, entry in manifest.items()}
    content = {"format": FORMAT, "version": VERSION, "run": run, "files": files}
    return json.dumps(content, separators=(",", ":")).encode() + b"\n"


def fetch(file: Location) -> bytes:
    if (file.fs.size(file.key) if isinstance(file, Remote) else file.stat().st_size) > _MOST_BYTES:
        raise Damaged.because(file, f"is damaged: it is larger than {_MOST_BYTES >> 20} MiB")
    return file.read_bytes()


def decode(text: bytes, file: Location) -> tuple[Manifest, str | None]:
    """The files, and the run."""
    try:
        content = json.loads(text)
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] not in (1, VERSION):
            raise RuntimeError(
                f"{file} has version {content['version']!r}, and this isoshard reads up to {VERSION}. Upgrade it."
            )
        manifest: Manifest = {
            name: PieceChecksums(**entry) if "pieces" in entry else Checksum(**entry)
            for name, entry in content["files"].items()
        }
        if not isinstance(manifest.get(".metadata"), Checksum) or any(Path(name).name != name for name in manifest):
            raise ValueError("it does not list this folder's files")
        if not all(isinstance(checksums.size, int | float) for checksums in manifest.values()):
            raise ValueError("a size is not a number")
        if (run := content.get("run", UNNAMED_RUN)) is not None and not re.fullmatch("[0-9a-z]{1,32}", run):
            raise ValueError("its run has no valid name")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise Damaged.because(file, f"is damaged ({type(error).__name__}: {error})") from error
    return manifest, run


def read(file: Location) -> Manifest:
    return decode(fetch(file), file)[0]


def require_size(file: Location, found: int | None, expected: int) -> None:
    if found is None:
        raise Damaged.because(file, "is missing")
    if found < expected:
        raise Damaged.because(file, f"is truncated: it has {found} of {expected} bytes")


def require_intact(file: Path, expected: Checksum | PieceChecksums) -> None:
    """Reads all of the file."""
    if isinstance(expected, Checksum):
        return require_same(file, Checksum.of(file), expected)
    require_size(file, file.stat().st_size, expected.size)
    ends = [*(offset for offset, _, _ in expected.pieces[1:]), expected.size]
    with file.open("rb") as stream:
        for (offset, checksum, start), end in zip(expected.pieces, ends, strict=False):
            crc = 0
            for at in range(offset, end, 1 << 20):
                crc = zlib.crc32(stream.read(min(1 << 20, end - at)), crc)
            if piece_checksum(crc, start) != checksum:
                raise Damaged.altered(file)
        if stream.read(1):
            raise Damaged.altered(file)


def require_same(file: Location, found: Checksum, expected: Checksum | PieceChecksums) -> None:
    require_size(file, found.size, expected.size)
    if found != expected:
        raise Damaged.altered(file)
