"""Runs clang-tidy on every source file of a build. Usage: tidy.py BUILD_FOLDER JOBS

Torch's headers take most of the time, so all of src/ is checked as one translation unit, and the tests as another.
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
KEPT_FLAGS = re.compile(r"-(I|D|std=|m|isystem)")


# It is a project of its own, so it is not in the build.
EXAMPLE = ROOT / "examples/cpp/train.cc"


def batches_of(build: Path) -> list[tuple[list[str], list[str]]]:
    """Files, and the flags of all of them together."""
    files: dict[str, dict[str, None]] = defaultdict(dict)
    flags: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, command = Path(entry["file"]), re.sub(r" -(include|o|c) \S+", "", entry["command"])
        # A unity build's file includes the real ones.
        sources = (
            re.findall(r'#include "(.+\.cc)"', source.read_text()) if source.is_relative_to(build) else [str(source)]
        )
        for file in sources:
            batch = (
                command if file.endswith("/variant.cc") else "src" if Path(file).is_relative_to(ROOT / "src") else ""
            )
            files[batch][file] = None
            own = shlex.split(command.replace("-isystem ", "-isystem"))[1:]
            flags[batch] |= dict.fromkeys(flag for flag in own if KEPT_FLAGS.match(flag))
    files["src"][str(EXAMPLE)] = None
    return sorted(((list(files[batch]), list(flags[batch])) for batch in files), key=lambda batch: -len(batch[0]))


def check(source: Path, files: list[str], flags: list[str]) -> bool:
    source.write_text("".join(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n' for file in files))
    own_files = f"--header-filter=^{re.escape(str(ROOT))}/(include|src|tests|benchmarks|examples)/"
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", own_files, str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, sep="")
    return result.returncode == 0


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    with ThreadPoolExecutor(int(sys.argv[2])) as pool:
        checks = [
            pool.submit(check, build / f"tidy_{index}.cc", files, flags)
            for index, (files, flags) in enumerate(batches_of(build))
        ]
    failed = sum(not done.result() for done in checks)
    print(f"clang-tidy: {failed} of {len(checks)} batches have findings")
    sys.exit(1 if failed or not checks else 0)


if __name__ == "__main__":
    main()
