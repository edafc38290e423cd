"""Which build of the extension a torch gets. The builds and the torch are mocks: tests/installs/ has real ones."""

import importlib
import sys
import types

import pytest

from _isoshard_command import builds
from places import ROOT

TENSOR, CONFIG = "torch/include/Tensor.h,sha256=a,1", "torch/include/Config.h,sha256=b,2"


@pytest.fixture
def chosen_for(tmp_path, monkeypatch):
    package = tmp_path / "site packages/isoshard"
    for name, headers in {"2.12.1+cu130": [TENSOR, CONFIG], "2.13.0+cu130": [TENSOR], "2.14.0+cu130": None}.items():
        (build := package / "_builds" / name).mkdir(parents=True)
        (build / "_C.abi3.so").touch()
        if headers:
            (build / "headers.csv").write_text("".join(f"{line}\n" for line in headers))
    (package / "source.tar.gz").touch()
    monkeypatch.setattr(builds, "_PACKAGE", package)

    def choose(version, installed_as, *lines):
        (information := tmp_path / f"torch-{installed_as}.dist-info").mkdir()
        (information / "RECORD").write_bytes("".join(f"{line}\r\n" for line in lines).encode())  # As pip writes it.
        torch = types.SimpleNamespace(__version__=version, __file__=str(tmp_path / "torch/__init__.py"))
        with monkeypatch.context() as patches:
            patches.setitem(sys.modules, "torch", torch)
            return builds.extension_folder().rpartition("/")[2]

    return choose


def test_a_torch_gets_the_build_that_was_made_for_it(chosen_for):
    assert chosen_for("2.14.0+cu130", "2.14.0") == "2.14.0+cu130"


@pytest.mark.parametrize(("version", "installed_as"), [("2.12.0+cu130", "2.12.0"), ("2.12.1+cpu", "2.12.1+cpu")])
def test_a_patch_or_variant_with_the_same_headers_shares_a_build(chosen_for, version, installed_as):
    assert chosen_for(version, installed_as, "torch/include/Unread.h,sha256=c,3", CONFIG, TENSOR) == "2.12.1+cu130"


@pytest.mark.parametrize(
    "torch",
    [
        pytest.param(("2.12.1+cpu", "2.12.1+cpu", TENSOR, CONFIG.replace("=b", "=c")), id="a header differs"),
        pytest.param(("2.12.1+cpu", "2.12.1+cpu", TENSOR), id="a header is missing"),
        pytest.param(("2.12.2", "2.12.1", TENSOR, CONFIG), id="the record is another torch's"),
        pytest.param(("2.14.1+cu130", "2.14.1", TENSOR, CONFIG), id="the build lists no headers"),
        pytest.param(("2.15.0+cu130", "2.15.0", TENSOR, CONFIG), id="another minor release"),
    ],
)
def test_any_other_torch_gets_one_line_with_the_command(chosen_for, torch):
    with pytest.raises(ImportError, match=r"^isoshard: .* -m pip install --force-reinstall .* '.*/source.tar.gz'$"):
        chosen_for(*torch)


def test_the_wheel_is_built_for_the_last_patch_of_each_minor_release(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "build_support")
    newest_patches = importlib.import_module("release").newest_patches
    offered = ["2.13.0rc1", "2.12.10", "2.12.9", "2.11.0", "2.10.0", "2.9.1"]
    assert newest_patches(offered, []) == ["2.10.0", "2.11.0", "2.12.10"]
    assert newest_patches(offered, ["2.11"]) == ["2.11.0"]
    with pytest.raises(SystemExit, match="only these"):
        newest_patches(offered, ["2.9"])
