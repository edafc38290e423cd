"""Makes the virtual environment that `make` works in. Usage: environment.py FOLDER COMPILER [--reuse-packages]

It first names whatever this machine lacks, in one line. Old Pythons must be able to run it that far.
"""

import importlib.util
import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

_CXX20 = "#include <source_location>\n#include <sstream>\nstd::string_view text = std::ostringstream().view();\n"


def missing_tool(compiler: str, reuses_packages: bool) -> str:
    command = shlex.split(compiler)
    if sys.platform != "linux":
        return "Linux."
    if sys.version_info < (3, 10):  # noqa: UP036
        return "Python 3.10 or later. Name one with PYTHON=."
    if shutil.which(command[0]) is None:
        return f"a C++ compiler, and there is no {command[0]}. Install g++ 12 or later, or name one with CXX=."
    trial = [*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(trial, input=_CXX20, text=True, capture_output=True).returncode != 0:
        return f"C++20, and {command[0]} is too old. Install g++ 12 or later, or name one with CXX=."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers. Install python3-dev, or its equal on your system."
    if importlib.util.find_spec("ensurepip") is None and not (reuses_packages and importlib.util.find_spec("pip")):
        return "Python's venv module. Install python3-venv, or its equal on your system."
    if reuses_packages and importlib.util.find_spec("torch") is None:
        return f"torch in {sys.executable} for TORCH=installed. Name the Python that has it with PYTHON=."
    return ""


def show_packages_to(folder: Path) -> None:
    """`--system-site-packages` would show the base Python's, and torch is usually in another environment."""
    own = next(folder.glob("lib/python*/site-packages"))
    theirs = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (own / "reused.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in theirs))
    for name in ("cmake", "ninja"):
        tool, link = shutil.which(name, path=sysconfig.get_path("scripts")), folder / "bin" / name
        if tool and not os.path.lexists(link):
            link.symlink_to(tool)


def main() -> None:
    folder, reuses_packages = Path(sys.argv[1]), "--reuse-packages" in sys.argv
    if need := missing_tool(sys.argv[2], reuses_packages):
        sys.exit(f"isoshard needs {need}")
    if not (folder / "bin/python").exists():
        venv.create(folder, symlinks=True, with_pip=importlib.util.find_spec("ensurepip") is not None)
    if reuses_packages:
        show_packages_to(folder)


if __name__ == "__main__":
    main()
