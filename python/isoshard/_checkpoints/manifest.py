"""The list of a checkpoint's files, with their sizes and checksums."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

FORMAT, VERSION = "isoshard-manifest", 1

# Real ones take about 150 bytes a rank.
_MOST_BYTES = 64 << 20

_ADVICE = "Restore it from a copy, or load another checkpoint."


@dataclass(frozen=True)
class Checksum:
    size: int
    sha256: str

    @staticmethod
    def of_bytes(content: bytes) -> "Checksum":
        return Checksum(len(content), hashlib.sha256(content).hexdigest())

    @staticmethod
    def of(file: Path) -> "Checksum":
        digest, size = hashlib.sha256(), 0
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
                size += len(block)
        return Checksum(size, digest.hexdigest())


Manifest = dict[str, Checksum]


def encode(manifest: Manifest) -> bytes:
    files = {name: asdict(checksum) for name, checksum in manifest.items()}
    return json.dumps({"format": FORMAT, "version": VERSION, "files": files}, indent=1).encode() + b"\n"


def read(file: Path) -> Manifest:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        content = json.loads(file.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] != VERSION:
            raise RuntimeError(
                f"{file} has version {content['version']!r}, and this isoshard reads {VERSION}. Upgrade it."
            )
        manifest = {name: Checksum(**checksum) for name, checksum in content["files"].items()}
        if ".metadata" not in manifest or any(Path(name).name != name for name in manifest):
            raise ValueError("it does not list this folder's files")
        if not all(isinstance(checksum.size, int | float) for checksum in manifest.values()):
            raise ValueError("a size is not a number")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise RuntimeError(f"{file} is damaged ({type(error).__name__}: {error}). {_ADVICE}") from error
    return manifest


def require_size(file: Path, size: int) -> None:
    if not file.is_file():
        raise RuntimeError(f"{file} is missing. {_ADVICE}")
    if file.stat().st_size < size:
        raise RuntimeError(f"{file} is truncated: it has {file.stat().st_size} of {size} bytes. {_ADVICE}")


def verify(file: Path, expected: Checksum, content: bytes | None = None) -> None:
    """`content` is what was read from the file, if it has been."""
    if content is None:
        require_size(file, expected.size)
    if (Checksum.of(file) if content is None else Checksum.of_bytes(content)) != expected:
        require_size(file, expected.size)
        raise RuntimeError(f"{file} was altered: its checksum is not the one in the manifest. {_ADVICE}")
