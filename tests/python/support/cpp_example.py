"""Builds the C++ example as a user would: outside the tree, from the installed package."""

import shutil
import subprocess

from places import BUILD


def build_example(source, folder):
    shutil.copytree(source, folder / "source")
    for arguments in (
        ["--install", BUILD, "--prefix", folder / "installed"],
        ["-S", folder / "source", "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={folder / 'installed'}"],
        ["--build", folder],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    return folder / "gpt"
