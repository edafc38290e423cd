"""The `isoshard` command's first steps. They lie outside the package, since importing that imports torch."""

import importlib
import json
import os
import sys
import tempfile
from typing import TextIO

from .arguments import parse
from .builds import extension_folder
from .printable import printable

BAD_INPUT = 2


def main() -> int:
    """Gives help at once, and says in one line why the package cannot be imported."""
    arguments = parse(sys.argv[1:])
    try:
        extension_folder()
        tempfile.gettempdir()
    except ImportError as error:
        return refuse(error, arguments.json)
    except OSError:
        problem = "no temporary folder can be written to. Free some disk, or set TMPDIR to a folder that has room."
        return refuse(OSError(problem), arguments.json)
    return int(importlib.import_module("isoshard.__main__").main())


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
