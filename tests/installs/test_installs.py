"""Installs the last commit as users would, into new environments, with pip's isolated builds. It downloads torch."""

import os
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDER_TORCH = "2.10.0"


class Environment:
    def __init__(self, folder, *packages):
        venv.create(folder, with_pip=True, symlinks=True)
        self.folder = folder
        if packages:
            self.pip("install", *packages)

    def run(self, program, *arguments, check=True):
        """In a folder that has nothing of the checkout, and without the tools of the checkout's environment."""
        path = [folder for folder in os.environ["PATH"].split(":") if not folder.startswith(str(ROOT))]
        variables = os.environ | {"PATH": ":".join([str(self.folder / "bin"), *path])}
        command = [self.folder / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout + result.stderr

    def pip(self, *arguments):
        return self.run("python", "-m", "pip", *arguments)

    def assert_runs_the_demo(self):
        assert "identical, bit for bit" in self.run("isoshard", "demo", "--steps=10")
        files = self.pip("show", "--files", "isoshard")
        assert all(name in files for name in ("isoshard/py.typed", "isoshard/_C.pyi", "LICENSE"))


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("empty"))


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("older"), f"torch=={OLDER_TORCH}", "build")


def test_from_git_into_an_empty_environment(empty):
    empty.pip("install", f"git+{ROOT.as_uri()}")
    empty.assert_runs_the_demo()


def test_from_the_source_distribution_beside_an_older_torch(older, tmp_path):
    older.run("python", "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    older.pip("install", *tmp_path.glob("*.tar.gz"))
    assert f"torch {OLDER_TORCH}" in older.run("isoshard", "--version")
    older.assert_runs_the_demo()


def test_from_a_wheel_which_another_torch_refuses(older, empty, tmp_path):
    older.pip("uninstall", "--yes", "isoshard")
    older.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    older.pip("install", wheel)
    assert f"torch {OLDER_TORCH}" in older.run("isoshard", "--version")
    older.assert_runs_the_demo()

    empty.pip("uninstall", "--yes", "isoshard")
    empty.pip("install", wheel)
    refusal = empty.run("isoshard", "demo", check=False)
    assert f"built for torch {OLDER_TORCH}" in refusal and "pip install --force-reinstall" in refusal
