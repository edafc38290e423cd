"""Text for the examples: the user's own file, or the Python manual that ships with Python."""

import codecs
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
MOST_BYTES = 1 << 28  # Every rank reads the whole file.

_BYTE_ORDER_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(file: Path | None) -> str:
    """Exits with the reason if the file cannot be used."""
    if file is None:
        return "\n\n".join(topics[name] for name in sorted(topics))
    try:
        with file.open("rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise SystemExit(f"Cannot read {file}: {error.strerror}.") from error
    if len(raw) > MOST_BYTES:
        raise SystemExit(
            f"{file} is larger than {MOST_BYTES >> 20} MiB, which is this example's limit. Use a part of it."
        )
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise SystemExit(f"{file} is not UTF-8 text: see byte {error.start}. Save it as UTF-8.") from error
    if "\0" in text:
        raise SystemExit(f"{file} has zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if len(text.strip()) < 2:
        raise SystemExit(f"{file} has no text to train on.")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def passages(text: str, longest: int) -> list[bytes]:
    """Each paragraph in pieces of up to `longest` bytes and one more to predict, so lengths are uneven."""
    paragraphs = [(" ".join(part.split()) + "\n").encode() for part in re.split(r"\n\s*\n", text)]
    return [p[first : first + longest + 1] for p in paragraphs for first in range(0, len(p) - 1, longest)]


def pad(samples: list[bytes]) -> tuple[Tensor, Tensor]:
    """Inputs and labels. Padding has the label `IGNORED`."""
    rows = [torch.tensor(list(sample)) for sample in samples]
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return inputs, pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
