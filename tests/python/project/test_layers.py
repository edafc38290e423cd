"""The check that dependencies point one way."""

import shutil
import subprocess
import sys

import pytest

from places import ROOT


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("src/kernels/cpu/tile.h", "", None),
        ("src/kernels/cpu/tile.h", "#include <ATen/ATen.h>", "includes torch"),
        ("src/comm/connect.cc", '#include "schedule/scheduler.h"', "must not use"),
        ("src/device/fold.cc", '#include "isoshard/unit.h"', "must not use"),
        ("src/parity/rules.cc", '#include "isoshard/engine.h"', "must not use"),
        ("src/bindings/unit.cc", '#include "schedule/scheduler.h"', "not public"),
        ("include/isoshard/new.h", "", "in no layer"),
        ("python/isoshard/_wrap/parameters/slots.py", "from .store import ModuleStore", "in a ring"),
        ("python/isoshard/_wrap/api/wrap.py", "from ..._switch import scaling", "which _wrap/api must not use"),
        ("python/isoshard/_wrap/new.py", "from .api import wrap", "in no layer"),
        ("python/isoshard/_wrap/parameters/slots.py", "import torch._dynamo", "Private torch names"),
    ],
)
def test_a_dependency_that_points_the_wrong_way_is_named(tmp_path, file, line, complaint):
    for folder in ("src", "include", "python"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("_builds", "__pycache__"))
    with (tmp_path / file).open("a") as source:
        print(line, file=source)
    result = subprocess.run([sys.executable, "-S", ROOT / ".ci/layers.py", tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "") if complaint is None else complaint in result.stderr
