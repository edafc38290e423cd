"""Finds the extension that fits this torch. LibTorch has no stable C++ ABI, so no other is ever loaded."""

import shlex
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_PACKAGE = Path(__file__).parents[1] / "isoshard"


def extension_folder() -> str:
    import torch  # Not before the command has given any help that was asked for.

    files = sorted(file for suffix in EXTENSION_SUFFIXES for file in _PACKAGE.glob(f"_builds/*/_C{suffix}"))
    built = {file.parent.name: file.parent for file in files}
    if (version := str(torch.__version__)) in built:
        return str(built[version])
    for name, folder in built.items():
        if name.split(".")[:2] == version.split(".")[:2] and _has_same_headers(folder, Path(torch.__file__), version):
            return str(folder)
    problem = "it is not built for this Python"
    if built:
        problem = f"it was built for torch {', '.join(built)}, and this is {version}"
    raise ImportError(f"isoshard: {problem}. {_fix()}")


def _has_same_headers(build: Path, torch_file: Path, version: str) -> bool:
    """Compiling for such a torch would give the same code. That lets a release's patches and variants share a build.

    A released wheel lists the headers that each build read, as lines of torch's RECORD, which has their hashes.
    """
    needed = build / "headers.csv"
    # PyPI's releases leave the variant, such as +cu128, out of the folder's name.
    names = {f"torch-{each}.dist-info" for each in (version, version.partition("+")[0])}
    records = [record for name in names if (record := torch_file.parents[1] / name / "RECORD").exists()]
    if len(records) != 1 or not needed.exists():
        return False
    lines = set(needed.read_bytes().splitlines())
    return bool(lines) and lines <= set(records[0].read_bytes().splitlines())


def _fix() -> str:
    if (_PACKAGE.parents[1] / "Makefile").exists():
        return f"Run `make` in {_PACKAGE.parents[1]}, with TORCH=installed to build for this Python's torch."
    install = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps --no-cache-dir"
    if (source := _PACKAGE / "source.tar.gz").exists():  # A released wheel carries it.
        return f"With g++ 12 or later, build it for this torch: {install} {shlex.quote(str(source))}"
    return (
        f"Build it for this torch with `{install} SOURCE`, where SOURCE is its folder, source distribution or git "
        "address, not a wheel."
    )
