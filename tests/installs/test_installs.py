"""Installs the last commit as users would, into new environments. It downloads torch, and a model from the hub."""

import os
import subprocess
import venv

import pytest

from guides import GUIDES, follow
from places import ROOT

OLDER_TORCH = "2.10.0"


class Environment:
    def __init__(self, folder, *packages):
        venv.create(folder, with_pip=True, symlinks=True)
        self.folder = folder
        # Without the tools of the checkout's environment.
        path = [each for each in os.environ["PATH"].split(":") if not each.startswith(str(ROOT))]
        self.variables = os.environ | {"PATH": ":".join([str(folder / "bin"), *path])}
        if packages:
            self.pip("install", *packages)

    def run(self, program, *arguments, check=True):
        """In a folder that has nothing of the checkout."""
        command = [self.folder / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout + result.stderr

    def pip(self, *arguments):
        return self.run("python", "-m", "pip", *arguments)

    def assert_runs_the_demo(self):
        assert "identical, bit for bit" in self.run("isoshard", "demo", "--steps=10")
        files = self.pip("show", "--files", "isoshard")
        assert all(name in files for name in ("isoshard/py.typed", "isoshard/_C.pyi", "LICENSE"))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("empty"), f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("older"), f"torch=={OLDER_TORCH}", "build")


def test_from_git_into_an_empty_environment(from_git):
    from_git.assert_runs_the_demo()


@pytest.mark.parametrize("name", list(reversed(GUIDES)))  # Those that need no other package come first.
def test_each_guide_works_there(from_git, name, tmp_path):
    follow(name, tmp_path, from_git.variables, installs=True)


def test_from_the_source_distribution_beside_an_older_torch(older, tmp_path):
    older.run("python", "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    older.pip("install", *tmp_path.glob("*.tar.gz"))
    assert f"torch {OLDER_TORCH}" in older.run("isoshard", "--version")
    older.assert_runs_the_demo()


def test_from_a_wheel_which_another_torch_refuses(older, from_git, tmp_path):
    older.pip("uninstall", "--yes", "isoshard")
    older.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    older.pip("install", wheel)
    assert f"torch {OLDER_TORCH}" in older.run("isoshard", "--version")
    older.assert_runs_the_demo()

    from_git.pip("uninstall", "--yes", "isoshard")
    from_git.pip("install", wheel)
    (refusal,) = from_git.run("isoshard", "demo", check=False).splitlines()
    assert f"built for torch {OLDER_TORCH}" in refusal and "pip install --force-reinstall" in refusal
