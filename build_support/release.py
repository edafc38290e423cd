"""Builds one wheel that serves several torch releases, on glibc 2.28 or later. `make wheel` runs it.

Usage: release.py WORK_FOLDER OLD_LIBSTDCXX [RELEASE ...], with the Python of the toolchain that the Makefile installs.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import backend

_ROOT = Path(__file__).resolve().parents[1]
_LINKED = ("libtorch_cpu.so", "libtorch_python.so", "libc10.so", "libgomp.so.1")
# These differ in every patch, and only in what they say of the release and of how it was built.
_VERSION_HEADERS = {"torch/include/torch/headeronly/version.h"}


def _python(*arguments: str | Path) -> str:
    return subprocess.run([sys.executable, "-m", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def newest_patches(offered: list[str], wanted: list[str]) -> list[str]:
    """The last patch of each minor release that isoshard supports, or of the wanted ones."""
    numbers = sorted(tuple(map(int, each.split("."))) for each in offered if re.fullmatch(r"\d+\.\d+\.\d+", each))
    newest = {f"{n[0]}.{n[1]}": ".".join(map(str, n)) for n in numbers if n[:2] >= backend.OLDEST_TORCH}
    if not newest or set(wanted) - set(newest):
        raise SystemExit(f"isoshard: pip offers this Python only these torch releases to build for: {[*newest]}.")
    return [release for minor, release in newest.items() if minor in wanted or not wanted]


def _fetch_torch(release: str, folder: Path) -> None:
    """Keeps only what a build reads. Torch is never imported, so it needs none of its dependencies."""
    if folder.exists():
        return
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _python("pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "-d", scratch, f"torch=={release}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            ends = (*_LINKED, "torch/version.py", ".dist-info/RECORD")
            names = [name for name in wheel.namelist() if name.startswith("torch/include/") or name.endswith(ends)]
            wheel.extractall(Path(scratch, "kept"), names)
        Path(scratch, "kept").rename(folder)


def _headers_read(build: Path, torch: Path) -> str:
    """The lines of torch's RECORD for the headers that the compiler read. builds.py compares them at import."""
    listing = subprocess.run(["ninja", "-C", build, "-t", "deps"], check=True, capture_output=True, text=True).stdout
    paths = {(build / line).resolve() for line in {line.strip() for line in listing.splitlines() if line[:1] == " "}}
    headers = torch / "torch/include"  # The listing also has the libraries that the linker read.
    names = {str(path.relative_to(torch)) for path in paths if path.is_relative_to(headers)} - _VERSION_HEADERS
    record = next(torch.glob("torch-*.dist-info/RECORD")).read_text().splitlines()
    line_of = {line.partition(",")[0]: line for line in record}
    return "".join(f"{line_of[name]}\n" for name in sorted(names))


def _add_build(release: str, work: Path, old_libstdcxx: Path, contents: Path) -> None:
    torch, build = work / f"torch-{release}", work / f"build-{release}"
    _fetch_torch(release, torch)
    settings = {
        "build-dir": str(build),
        "cmake.define.TORCH_ROOT": str(torch / "torch"),
        # Torch's assertions name their files, which would show this machine's folders in users' errors.
        "cmake.define.CMAKE_CXX_FLAGS": shlex.quote(f"-ffile-prefix-map={_ROOT}/="),
        # As in manylinux's own compilers: the C++ library is the system's, which torch shares, and only what an old
        # one lacks is linked in. A whole copy would have its own locales, and crash in streams that torch writes to.
        "cmake.define.CMAKE_CXX_STANDARD_LIBRARIES": str(old_libstdcxx),
        "cmake.define.CMAKE_MODULE_LINKER_FLAGS": "-static-libstdc++ -Wl,--exclude-libs,libstdc++.a",
    }
    with zipfile.ZipFile(build / backend.build_wheel(str(build), settings)) as wheel:
        wheel.extractall(contents)
        (extension,) = [contents / name for name in wheel.namelist() if name.endswith(".so")]
    # The toolchain adds its own folder. Removing that alone would leave its text in the file.
    for options in (["--set-rpath", ""], ["--remove-rpath"]):
        subprocess.run(["patchelf", *options, extension], check=True)
    extension.with_name("headers.csv").write_text(_headers_read(build, torch))


def main() -> None:
    work, old_libstdcxx = (Path(each).resolve() for each in sys.argv[1:3])
    offered = json.loads(_python("pip", "index", "versions", "--json", "torch"))["versions"]
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        contents = Path(scratch, "contents")
        for release in newest_patches(offered, sys.argv[3:]):
            _add_build(release, work, old_libstdcxx, contents)
        source = _ROOT / "dist" / backend.build_sdist(str(_ROOT / "dist"))
        shutil.copy(source, contents / "isoshard/source.tar.gz")
        _python("wheel", "pack", "--dest-dir", scratch, contents)
        # It gives the tag only if no symbol is newer than the tag allows. Torch has loaded the excluded libraries.
        tag = ["--plat=manylinux_2_28_x86_64", "--only-plat", *(f"--exclude={name}" for name in _LINKED)]
        _python("auditwheel", "repair", *tag, "--wheel-dir", _ROOT / "dist", *Path(scratch).glob("*.whl"))


if __name__ == "__main__":
    main()
