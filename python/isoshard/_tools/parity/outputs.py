"""What the tools write may replace an earlier file of the same kind, and no other."""

import os
import shutil
import tempfile
from pathlib import Path


def is_replaceable(file: Path, mark: bytes) -> bool:
    """Whether it is new, is empty, or begins with the mark of its kind."""
    if not file.is_file():
        return not os.path.lexists(file)
    with file.open("rb") as stream:
        return stream.read(len(mark)) in (b"", mark)


def write_whole(file: Path, text: str) -> None:
    """If it fails, as on a full disk, an earlier file stays as it was. A link stays a link."""
    target = file.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".isoshard-", dir=target.parent) as folder:
            (draft := Path(folder, "draft")).write_text(text, encoding="utf-8")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise RuntimeError(f"isoshard: cannot write {file}: {error.strerror}. Give a place that has room.") from error
