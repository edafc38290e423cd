"""A new virtual environment, as a user would make it."""

import os
import subprocess
import venv

from places import ROOT


class Environment:
    def __init__(self, folder, *packages, has_tools=True):
        venv.create(folder, with_pip=True, symlinks=True)
        self.folder = folder
        # Without the tools of the checkout's environment.
        path = [each for each in os.environ["PATH"].split(":") if has_tools and not each.startswith(str(ROOT))]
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
