"""Runs clang-tidy on every source file of a build. Usage: tidy.py BUILD_FOLDER JOBS

Torch's headers take most of the time, so the files of a folder are checked as one translation unit.
"""

import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Not GCC's precompiled headers, warnings and OpenMP, which clang does not understand.
KEPT_FLAGS = re.compile(r"-(I|D|std=|m|isystem)|/")


def batches_of(build: Path) -> dict[tuple[str, ...], list[str]]:
    """Files by their compiler flags."""
    batches = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if not Path(entry["file"]).is_relative_to(build):
            command = re.sub(r" -(include|o|c) \S+", "", entry["command"])
            flags = [flag for flag in shlex.split(command)[1:] if KEPT_FLAGS.match(flag)]
            batches[(str(Path(entry["file"]).parent), *flags)].append(entry["file"])
    return batches


def check(source: Path, files: list[str], flags: tuple[str, ...]) -> bool:
    source.write_text("".join(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n' for file in files))
    own_files = f"--header-filter=^{re.escape(str(ROOT))}/(include|src|tests|benchmarks)/"
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", own_files, str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, sep="")
    return result.returncode == 0


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    with ThreadPoolExecutor(int(sys.argv[2])) as pool:
        checks = [
            pool.submit(check, build / f"tidy_{index}.cc", files, key[1:])
            for index, (key, files) in enumerate(batches_of(build).items())
        ]
    failed = sum(not done.result() for done in checks)
    print(f"clang-tidy: {failed} of {len(checks)} batches have findings")
    sys.exit(1 if failed or not checks else 0)


if __name__ == "__main__":
    main()
