"""The most telling checks on one GPU, in a fixed time. `make gpu-trial` builds the engine and runs this.

It goes on past a stage that fails or hangs, prints what each said, and rewrites the report after each. It exits 1
unless all pass.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from trial_stages import Outcome, Stage, run

TESTS = "tests/python/devices"
CORES_FOR_A_STAGE = 4
SECONDS_FOR_A_TEST = 20
REHEARSAL_SLOWNESS = 4  # It runs on whatever cores there are.


def stages_on(device: str) -> list[list[Stage]]:
    """In groups that run together, since most wait for Python to start. Those that measure time run alone."""
    is_real = device == "cuda"
    on_device = f"--device={device}"

    def tests(selection: str, backend: str = "nccl") -> list[str]:
        options = [f"--backend={backend}", f"--rank-seconds={SECONDS_FOR_A_TEST}"] if is_real else []
        return ["-m", "pytest", TESTS, on_device, *options, "-v", "-s", "--no-header", "--tb=short", "-k", selection]

    def launched(ranks: int, *script: str) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return [*torchrun, f"--nproc-per-node={ranks}", *script]

    # The simulator has no Inductor, so the rehearsal compiles for the CPU, or not at all.
    compiled = ["benchmarks/one_hash.py", "--compile", f"--device={'cuda' if is_real else 'cpu'}"]
    embedding = ["examples/embedding_mismatch.py", "--modes", "eager", *["compiled"] * is_real]
    llama = ["benchmarks/llama.py", on_device]
    kernels = ["benchmarks/device_kernels.py", on_device, *["--elements=16384"] * (not is_real)]
    groups = [
        [
            Stage("The switch: one hash on 1, 2 and 4 ranks", 120, ["benchmarks/one_hash.py", on_device]),
            Stage("The switch, with torch.compile", 120, compiled),
            Stage("The embedding case", 120, launched(1, *embedding)),
            Stage("PreMulSum in bf16", 120, tests("premulsum")),
        ],
        [Stage("Llama on one rank", 50, launched(1, *llama))],
        [Stage("Llama, as one of 8 fake ranks", 50, [*llama, "--fake-ranks=8"])],
        [Stage("Kernels: bits and bandwidth", 30, kernels)],
        [
            Stage("The contract over NCCL", 120, tests("long_sequences or every_set_up or give_atens_bits")),
            Stage("The contract over Gloo", 120, tests("long_sequences", "gloo")),
            Stage("Hosts, and refused operators", 120, tests("test_gpu_hosts or test_determinism")),
            Stage("Host waits and CUDA graphs", 120, tests("(test_steady_steps and not aten) or flex_attention")),
        ],
        [Stage("Llama on 2 ranks", 60, launched(2, *llama, "--layers=2", "--vocabulary=8192", "--rounds=3"))],
    ]
    scale = 1 if is_real else REHEARSAL_SLOWNESS
    return [[replace(stage, most_seconds=scale * stage.most_seconds) for stage in group] for group in groups]


def table_of(outcomes: list[Outcome]) -> str:
    rows = [f"| {each.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    return "\n".join(["| Stage | Result | Seconds |", "|---|---|---|", *rows])


def section_of(outcome: Outcome, most_lines: int) -> str:
    lines = outcome.output.splitlines()
    if len(lines) > most_lines:
        lines[most_lines // 4 : -3 * most_lines // 4] = ["..."]
    return "\n".join([f"## {outcome.title}: {outcome.verdict}", "", "````", *lines, "````"])


def run_all(groups: list[list[Stage]], deadline: float, report: Path, heading: str) -> bool:
    outcomes: list[Outcome] = []
    report.parent.mkdir(parents=True, exist_ok=True)
    print(f"# {heading}", flush=True)
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // CORES_FOR_A_STAGE)) as pool:
        for outcome in (each for group in groups for each in pool.map(lambda stage: run(stage, deadline), group)):
            outcomes.append(outcome)
            # The report may be on a machine that is gone by the time that someone looks.
            print(f"\n{section_of(outcome, 24 if outcome.verdict == 'passed' else 600)}", flush=True)
            sections = [section_of(each, 2000) for each in outcomes]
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
    parser.add_argument("--seconds", type=float, help="for everything, counted from --started (default: 530 on a GPU)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the stages whose titles have this text")
    arguments = parser.parse_args()
    groups = [[s for s in group if arguments.only.lower() in s.title.lower()] for group in stages_on(arguments.device)]
    if not any(groups):
        parser.error(f"no stage has {arguments.only!r} in its title")
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
    os.environ.update(defaults | {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | dict(os.environ))
    seconds = arguments.seconds or (530 if arguments.device == "cuda" else 530 * REHEARSAL_SLOWNESS)
    sys.exit(0 if run_all(groups, arguments.started + seconds, arguments.report, describe(arguments.device)) else 1)


if __name__ == "__main__":
    main()
