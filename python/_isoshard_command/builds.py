"""Finds the extension that was built for this torch. LibTorch has no stable C++ ABI, so no other is ever loaded."""

from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_PACKAGE = Path(__file__).parents[1] / "isoshard"


def extension_folder() -> str:
    import torch  # Not before the command has given any help that was asked for.

    files = sorted(file for suffix in EXTENSION_SUFFIXES for file in _PACKAGE.glob(f"_builds/*/_C{suffix}"))
    built = {file.parent.name: file.parent for file in files}
    if (version := str(torch.__version__)) in built:
        return str(built[version])
    problem = "it is not built for this Python"
    if built:
        problem = f"it was built for torch {' and '.join(built)}, and this is {version}"
    if (_PACKAGE.parents[1] / "Makefile").exists():
        fix = f"Run `make` in {_PACKAGE.parents[1]}, with TORCH=installed to build for this Python's torch."
    else:
        fix = (
            "Build it for this torch with `pip install --force-reinstall --no-deps --no-cache-dir SOURCE`, where "
            "SOURCE is its folder, source distribution or git address, not a wheel."
        )
    raise ImportError(f"isoshard: {problem}. {fix}")
