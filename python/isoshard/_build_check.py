"""Finds the extension that was built for this torch. LibTorch has no stable C++ ABI, so no other is ever loaded."""

from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent


def extension_folder() -> str:
    built = {file.parent.name: file.parent for file in sorted(_PACKAGE.glob("_builds/*/_C.*.so"))}
    if (version := str(torch.__version__)) in built:
        return str(built[version])
    problem = f"it was built for torch {' and '.join(built)}, and this is {version}" if built else "it is not built"
    if (_PACKAGE.parents[1] / "Makefile").exists():
        fix = f"Run `make` in {_PACKAGE.parents[1]}, with TORCH=installed to build for this Python's torch."
    else:
        fix = (
            "Build it for this torch with `pip install --force-reinstall --no-deps --no-cache-dir SOURCE`, where "
            "SOURCE is its folder, source distribution or git address, not a wheel."
        )
    raise ImportError(f"isoshard: {problem}. {fix}")
