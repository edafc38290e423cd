"""Installs what `make wheel` left in dist/. It downloads several releases of torch."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from environments import Environment
from places import ROOT

VERSION = re.search(r'__version__ = "(.*)"', (ROOT / "python/isoshard/__init__.py").read_text())[1]
PYTHON = "{}.{}".format(*sys.version_info)
# The wheel is built for a later patch of this release.
EARLIER_PATCH = "2.14.0"
TRAINING = """
import torch, isoshard
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = isoshard.fully_shard(torch.nn.Linear(2, 1))
model(torch.tensor([[3.0, 5.0]])).sum().backward()
print("gradient", model.weight.grad.full_tensor().tolist())
isoshard.dump_gradients(model, "dump.safetensors")
"""


@pytest.fixture
def wheel():
    (found,) = ROOT.glob(f"dist/isoshard-{VERSION}-cp{PYTHON.replace('.', '')}-*manylinux_2_28_x86_64.whl")
    return found


@pytest.fixture
def folder(tmp_path):
    """Each environment takes gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("release", ["2.10", "2.11", "the newest"])
def test_it_runs_the_demo_with_no_compiler(wheel, folder, release):
    wanted = [] if release == "the newest" else [f"torch=={release}.*"]
    environment = Environment(folder, *wanted, wheel, has_tools=False)
    assert not any(shutil.which(name, path=environment.variables["PATH"]) for name in ("c++", "g++", "cc", "gcc"))
    assert not wanted or f"torch {release}." in environment.run("isoshard", "--version")
    environment.assert_runs_the_demo()


def test_a_patch_shares_a_build_and_a_torch_with_other_headers_gets_a_command_that_works(wheel, folder):
    environment = Environment(folder, f"torch=={EARLIER_PATCH}", wheel)
    assert not list(folder.glob(f"lib/*/site-packages/isoshard/_builds/{EARLIER_PATCH}*"))
    environment.assert_runs_the_demo()
    assert "gradient [[3.0, 5.0]]" in environment.run("python", "-c", TRAINING)
    assert EARLIER_PATCH.encode() in (folder / "dump.safetensors").read_bytes()

    (record,) = folder.glob("lib/*/site-packages/torch-*.dist-info/RECORD")
    record.write_text(record.read_text().replace("c10/core/TensorImpl.h,sha256=", "c10/core/TensorImpl.h,sha256=0"))
    (refusal,) = environment.run("isoshard", "demo", check=False).splitlines()
    environment.run(*shlex.split(refusal.rpartition("build it for this torch: ")[2]))
    assert list(folder.glob(f"lib/*/site-packages/isoshard/_builds/{EARLIER_PATCH}*"))
    assert "gradient [[3.0, 5.0]]" in environment.run("python", "-c", TRAINING)


def test_it_trains_on_glibc_2_28(wheel, folder):
    """The toolchain's Python, under the loader and the libraries of a system of that age."""
    tools, old = (ROOT / f"build/wheel-{PYTHON}" / name for name in ("tools", "old"))
    environment = Environment(folder, wheel)
    system = tools / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader = [system / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", f"{system}:{old / 'lib'}"]
    versions = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'), open('/proc/self/maps').read())"
    variables = environment.variables | {
        "PYTHONPATH": str(next(folder.glob("lib/*/site-packages"))),
        "LD_PRELOAD": str(old / "lib/libstdc++.so.6"),
    }
    command = [*loader, tools / "bin/python", "-c", TRAINING + versions]
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert "gradient [[3.0, 5.0]]" in result.stdout and "glibc 2.28" in result.stdout, result.stderr
    assert set(re.findall(r"libstdc\+\+\.so[.\d]*", result.stdout)) == {"libstdc++.so.6.0.24"}


def test_it_names_no_folder_of_the_machine_that_built_it(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if str(ROOT).encode() in archive.read(name)]
