"""What the command does before torch is imported. Python imports the package ahead of any entry point."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TextIO

from .._build_check import extension_folder
from .._printable import printable
from .arguments import parse

BAD_INPUT = 2


def start_if_command() -> None:
    """Gives help at once, and a build mismatch as one line. A program that imports isoshard is left alone."""
    if not _is_command():
        return
    arguments = parse(sys.argv[1:])
    try:
        extension_folder()
    except ImportError as error:
        sys.exit(refuse(error, arguments.json))
    try:
        tempfile.gettempdir()  # Torch cannot be imported without it.
    except OSError:
        error_text = "no temporary folder can be written to. Free some disk, or set TMPDIR to a folder that has room."
        sys.exit(refuse(OSError(error_text), arguments.json))


def refuse(error: Exception, as_json: bool) -> int:
    message = f"isoshard: {str(error).removeprefix('isoshard: ')}"
    _write(sys.stdout, f"{json.dumps({'error': message})}\n" * as_json)
    _write(sys.stderr, "".join(f"{printable(line)}\n" for line in message.split("\n")))
    return BAD_INPUT


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:  # Python would try again as it exits, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _is_command() -> bool:
    # While Python looks for a module that it is to run, "-m" stands in the place of the module's name.
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv) :][:1] in (["isoshard"], ["-misoshard"])
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "").name == "isoshard"
