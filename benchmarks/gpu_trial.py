"""The most telling checks on one GPU, in a fixed time. `make gpu-trial` builds the engine and runs this.

It goes on past a stage that fails or hangs, and rewrites the report after each. It exits 1 unless all pass.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = "tests/python/devices"
SECONDS_TO_STOP = 5
MOST_LINES = 150  # Of a stage's output.


@dataclass(frozen=True)
class Stage:
    title: str
    most_seconds: float
    arguments: list[str]  # For Python.


@dataclass(frozen=True)
class Outcome:
    title: str
    verdict: str
    seconds: float
    output: str


def stages_on(device: str) -> Iterator[Stage]:
    is_real = device == "cuda"
    on_device = [f"--device={device}"]

    def tests(selection: str, backend: str = "nccl") -> list[str]:
        options = [*on_device, *([f"--backend={backend}"] if is_real else []), "-q", "-s", "--tb=short", "-rfEs"]
        return ["-m", "pytest", TESTS, *options, "-k", selection]

    def launched(ranks: int, *script: str) -> list[str]:
        return [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
            *script,
        ]

    size = [] if is_real else ["--elements=16384"]
    yield Stage("Kernels: bits and bandwidth", 50, ["benchmarks/device_kernels.py", *on_device, *size])
    contract = "long_sequences or every_set_up or give_atens_bits"
    yield Stage("The contract over NCCL", 100, tests(contract))
    yield Stage("The contract over Gloo", 60, tests("long_sequences", "gloo"))
    # The simulator has no Inductor, so the rehearsal runs the example eagerly on the CPU.
    embedding = ["examples/embedding_mismatch.py", "--modes", "compiled" if is_real else "eager"]
    yield Stage("The embedding case, with flex_attention", 110, launched(1, *embedding))
    yield Stage("PreMulSum in bf16", 40, tests("premulsum"))
    llama = ["benchmarks/llama.py", *on_device]
    yield Stage("Llama, as one of 8 fake ranks", 60, [*llama, "--fake-ranks=8"])
    yield Stage("Llama on one rank", 60, launched(1, *llama))
    yield Stage("Host waits and CUDA graphs", 70, tests("test_steady_steps and not aten"))
    yield Stage("Llama on 2 ranks that share the GPU", 120, launched(2, *llama, "--rounds=2"))
    if is_real:
        yield Stage("Bits with compiled flex_attention", 100, tests("flex_attention"))


def run(stage: Stage, seconds_left: float) -> Outcome:
    limit = min(stage.most_seconds, seconds_left - SECONDS_TO_STOP)
    if limit < 1:
        return Outcome(stage.title, "not run: no time was left", 0, "")
    start = time.monotonic()
    # A file, not a pipe, which a rank that outlived its stage would hold open.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        # `timeout` signals the stage's whole process group.
        command = ["timeout", f"--kill-after={SECONDS_TO_STOP}", f"{limit:.1f}", sys.executable, "-u", *stage.arguments]
        status = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
        log.seek(0)
        lines = log.read().splitlines()
    seconds = time.monotonic() - start
    if len(lines) > MOST_LINES:
        lines[MOST_LINES // 2 : -MOST_LINES // 2] = ["..."]
    verdict = "passed" if status == 0 else "stopped at its time limit" if seconds >= limit - 0.1 else "FAILED"
    return Outcome(stage.title, verdict, seconds, "\n".join(lines))


def table_of(outcomes: list[Outcome]) -> str:
    rows = [f"| {each.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    return "\n".join(["| Stage | Result | Seconds |", "|---|---|---|", *rows])


def run_all(stages: list[Stage], deadline: float, report: Path, heading: str) -> bool:
    outcomes: list[Outcome] = []
    report.parent.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        print(f"{stage.title} ...", flush=True)
        outcomes.append(run(stage, deadline - time.time()))
        sections = [f"## {each.title}\n\n````\n{each.output}\n````" for each in outcomes if each.output]
        report.write_text("\n\n".join([f"# {heading}", table_of(outcomes), *sections]) + "\n")
    print(f"\n{table_of(outcomes)}\n\nThe report is {report}.")
    return all(outcome.verdict == "passed" for outcome in outcomes)


def describe(device: str) -> str:
    import torch  # It is slow to import, and only this needs it.

    if device != "cuda":
        return f"A rehearsal on the simulator, with torch {torch.__version__}. No GPU took part."
    if not torch.cuda.is_available():
        raise SystemExit(
            "The trial needs a GPU, and torch finds none. To rehearse it, run make gpu-trial DEVICE=simulated."
        )
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "simulated"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-trial.md"))
    parser.add_argument("--started", type=float, default=time.time(), help="when the build began, in Unix time")
    parser.add_argument("--seconds", type=float, default=530, help="for everything, counted from --started")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose titles have this text")
    arguments = parser.parse_args()
    stages = [stage for stage in stages_on(arguments.device) if arguments.only.lower() in stage.title.lower()]
    if not stages:
        parser.error(f"no stage has {arguments.only!r} in its title")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    passed = run_all(stages, arguments.started + arguments.seconds, arguments.report, describe(arguments.device))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
