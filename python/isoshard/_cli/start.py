"""What the command does before torch is imported. Python imports the package ahead of any entry point."""

import json
import sys
from pathlib import Path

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


def refuse(error: Exception, as_json: bool) -> int:
    message = f"isoshard: {str(error).removeprefix('isoshard: ')}"
    if as_json:
        print(json.dumps({"error": message}))
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return BAD_INPUT


def _is_command() -> bool:
    # While Python looks for a module that it is to run, "-m" stands in the place of the module's name.
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv) :][:1] in (["isoshard"], ["-misoshard"])
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "").name == "isoshard"
