"""scikit-build-core, made to build for the torch that the user already has.

LibTorch has no stable ABI. Left alone, pip's isolated build would download the newest torch and build for that.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build

OLDEST_TORCH = (2, 10)
_FIND_TORCH = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"

# A source distribution needs no torch.
build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist


@functools.cache
def _users_torch() -> Path | None:
    """Pip isolates a build by these two variables alone, so the same Python without them sees the user's packages."""
    environment = dict(os.environ)
    if "pip-build-env-" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    found = subprocess.run([sys.executable, "-c", _FIND_TORCH], env=environment, capture_output=True, text=True)
    if found.returncode != 0:
        return None
    root = Path(found.stdout.strip().splitlines()[-1])
    version = re.search(r"__version__ = .(\d+)\.(\d+)", (root / "version.py").read_text())
    if version and (int(version[1]), int(version[2])) < OLDEST_TORCH:
        # Going on would let pip replace it.
        raise SystemExit(f"isoshard needs torch 2.10 or later, and {root} is {version[1]}.{version[2]}. Upgrade it.")
    return root


def _for_users_torch(settings: dict[str, Any] | None) -> dict[str, Any]:
    root = _users_torch()
    return ({"cmake.define.TORCH_ROOT": str(root)} if root else {}) | (settings or {})


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    """With no torch yet, pip chooses the same release for the build as for the installation."""
    return build.get_requires_for_build_wheel(config_settings) + ([] if _users_torch() else ["torch>=2.10"])


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, _for_users_torch(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    return build.build_editable(wheel_directory, _for_users_torch(config_settings), metadata_directory)
