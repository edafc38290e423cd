"""What a new user meets before anything is built. tests/installs/ has the whole installations, which take long."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest
import torch

from places import ROOT


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("CXX=no-such-compiler", "a C++ compiler"), ("CXX=false", "too old"), ("PYTHON=no-such-python", "Python 3.10")],
)
def test_make_names_a_missing_tool_in_one_line(tmp_path, setting, message):
    shutil.copytree(ROOT / "build_support", tmp_path / "build_support")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    result = run("make", "demo", setting, cwd=tmp_path, env={"PATH": os.environ["PATH"]})
    (line,) = [line for line in (result.stdout + result.stderr).splitlines() if not line.startswith("make")]
    assert result.returncode != 0 and line.startswith("isoshard needs") and message in line
    assert not list(tmp_path.glob(".venv*"))


def test_an_environment_can_reuse_the_installed_torch(tmp_path):
    run(sys.executable, ROOT / "build_support/environment.py", tmp_path, "c++", "--reuse-packages", check=True)
    found = run(tmp_path / "bin/python", "-c", "import importlib.util as u; print(u.find_spec('torch').origin)")
    assert found.stdout.strip() == torch.__file__


@pytest.mark.parametrize("version", [None, "2.10.0+cpu", "2.9.1"])
def test_an_isolated_build_asks_for_torch_only_if_the_user_has_none(tmp_path, version):
    venv.create(tmp_path / "user", symlinks=True)
    theirs = next(tmp_path.glob("user/lib/*/site-packages")) / "torch"
    if version:
        theirs.mkdir()
        (theirs / "__init__.py").touch()
        (theirs / "version.py").write_text(f"__version__ = '{version}'")
    # As pip isolates a build: its own packages come first, and here they even include another torch.
    (tmp_path / "pip-build-env-1").symlink_to(os.path.dirname(torch.__path__[0]))
    isolated = {"PYTHONPATH": f"{tmp_path / 'pip-build-env-1'}:{ROOT / 'build_support'}", "PATH": os.environ["PATH"]}
    script = "import backend; print(backend.get_requires_for_build_wheel(), backend._for_users_torch(None))"
    result = run(tmp_path / "user/bin/python", "-c", script, env=isolated, cwd=ROOT)
    if version == "2.9.1":
        assert result.returncode != 0 and "needs torch 2.10 or later" in result.stderr
    else:
        assert ("torch>=2.10" in result.stdout, str(theirs) in result.stdout) == (not version, bool(version)), result


def test_the_source_distribution_has_what_a_build_needs_and_nothing_built(tmp_path):
    script = f"import backend; backend.build_sdist({str(tmp_path)!r})"
    run(sys.executable, "-c", script, cwd=ROOT, env=os.environ | {"PYTHONPATH": "build_support"}, check=True)
    with tarfile.open(next(tmp_path.glob("isoshard-*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "build_support/backend.py", "examples/demo.py", "python/isoshard/_C.pyi"} <= names
    assert not [name for name in names if name.endswith(".so") or name.startswith((".venv", "build/"))]
