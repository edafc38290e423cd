"""Writes the results of `make bench` into docs/performance.md, with its plot. Usage: report.py RESULTS_FOLDER"""

import json
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from contenders import DDP, FLOOR, FSDP2, FSDP2_KEPT, OURS, OURS_ADAMW, OURS_GLOO
from workloads import WORKLOADS, summary

PAGE = Path(__file__).parent.parent / "docs/performance.md"
DTYPES = ("float32", "bfloat16")
# These print a table each, which goes into the page as it is.
PRINTED = (
    *("optimizer", "reproducible", "switch_checks", "muon", "checkpoints", "pretrained"),
    *("ledger", "scale", "launches", "between_hosts", "switch_on_hosts", "overlap", "trees", "switch_memory"),
    *("snapshots", "recovery"),
)

Rows = list[dict[str, Any]]
Table = list[list[str]]


class Steps:
    def __init__(self, rows: Rows) -> None:
        self.rows = {(row["workload"], row["dtype"], row["contender"]): row for row in rows}
        self.cases = list(dict.fromkeys((row["workload"], row["dtype"]) for row in rows))
        self.names = list(dict.fromkeys(row["contender"] for row in rows))

    def ms(self, case: tuple[str, str], name: str) -> float:
        return statistics.median(self.rows[(*case, name)]["ms"])

    def overhead(self, case: tuple[str, str], name: str) -> float:
        """As a share of that of FSDP2 with the same setting."""
        floor = self.ms(case, FLOOR)
        return (self.ms(case, name) - floor) / (self.ms(case, FSDP2) - floor)

    def table(self, key: str, dtype: str) -> Table:
        cases = [case for case in self.cases if case[1] == dtype]
        show = summary if key == "ms" else lambda count: f"{count / 2**20:.1f}"
        cells = {name: [self.rows.get((*case, name), {}).get(key) for case in cases] for name in self.names}
        body = [
            [name, *("" if cell is None else show(cell) for cell in row)] for name, row in cells.items() if any(row)
        ]
        return [[dtype, *(case[0] for case in cases)], *body]


def target(measure: str, limit: float, values: Iterable[float], is_least: bool = False) -> list[str]:
    measured = list(values)
    is_met = min(measured) >= limit if is_least else max(measured) <= limit
    figures = ", ".join(f"{value:.2f}" for value in measured)
    return [measure, f"{'≥' if is_least else '≤'} {limit}", figures, "Met" if is_met else "**Missed**"]


def targets(steps: Steps, memory: Rows, kernels: dict[str, float]) -> Table:
    light = [(workload, dtype) for dtype in DTYPES for workload in list(WORKLOADS)[:2]]
    heavy = [("compute-bound", "float32")]
    peaks = {(row["workload"], row["contender"]): row for row in memory if row["kind"] == "peak"}
    pairs = [(row, peaks[workload, FSDP2]) for (workload, name), row in peaks.items() if name == OURS]
    long = next(row for row in memory if row["kind"] == "long")
    base, *grown = (row for row in memory if row["kind"] == "growth")
    sent = [[steps.rows[(*case, name)]["gradient_bytes"] for name in (OURS_GLOO, FSDP2)] for case in light[2:]]

    def against_peers(case: tuple[str, str]) -> float:
        return steps.ms(case, OURS) / min(steps.ms(case, name) for name in (DDP, FSDP2, FSDP2_KEPT))

    def growth(key: str) -> list[float]:
        return [row[key] / base[key] for row in grown]

    ours = [kernels[name] for name in ("cast to bf16", "fold of two fp32", "fold of two bf16")]
    return [
        ["Measure", "Target", "Measured", ""],
        target("Overhead in shared memory, over FSDP2's (a)", 0.06, (steps.overhead(case, OURS) for case in light[:2])),
        target("Overhead on Gloo, over FSDP2's (a)", 0.25, (steps.overhead(case, OURS_GLOO) for case in light[:2])),
        target("Step, over the fastest of DDP and FSDP2 (a)", 1, map(against_peers, light[:2])),
        target("Step with small layers in fp32, over DDP's", 0.9, [steps.ms(light[0], OURS) / steps.ms(light[0], DDP)]),
        target("Step, compute-bound, over the fastest of DDP and FSDP2", 1, map(against_peers, heavy)),
        target(
            "Step with isoshard's AdamW, compute-bound, over the floor",
            1.1,
            (steps.ms(case, OURS_ADAMW) / steps.ms(case, FLOOR) for case in heavy),
        ),
        target("Peak memory above idle, over FSDP2's (b)", 0.9, (a["peak_mib"] / b["peak_mib"] for a, b in pairs)),
        target(
            "Peak memory in all, over FSDP2's (b)",
            0.9,
            ((a["peak_mib"] + a["idle_mib"]) / (b["peak_mib"] + b["idle_mib"]) for a, b in pairs),
        ),
        target(
            "Memory after 500 more steps, over before",
            1.01,
            [(long["late_mib"] + long["idle_mib"]) / (long["early_mib"] + long["idle_mib"])],
        ),
        target("Gradient bytes in bf16 on Gloo, over FSDP2's: small, large layers", 0.5, (a / b for a, b in sent)),
        target(
            "Cast, fold of fp32, fold of bf16, over a plain copy's bytes a second",
            0.8,
            (speed / kernels["plain copy"] for speed in ours),
            True,
        ),
        target("Time to build and wrap (c)", 11, growth("wrap_ms")),
        target("Step time (c)", 11, growth("step_ms")),
        target("Peak memory above idle (c)", 11, growth("peak_mib")),
    ]


def plot(steps: Steps) -> None:
    figure, axes = plt.subplots(1, len(WORKLOADS), figsize=(10, 2.8), sharey=True, layout="constrained")
    for axis, workload in zip(axes, WORKLOADS, strict=True):
        names = [name for name in steps.names if (workload, "float32", name) in steps.rows]
        colours = ["#2a78b8" if name.startswith("isoshard") else "#aaaaaa" for name in names]
        bars = axis.barh(names, [steps.ms((workload, "float32"), name) for name in names], color=colours)
        axis.bar_label(bars, fmt="%.0f", padding=2)
        axis.set(title=workload, xlabel="ms a step, fp32, two CPU ranks", xmargin=0.15)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(PAGE.with_name("step-time.png"), dpi=90)


def table_in(file: Path) -> Table:
    lines = [line for line in file.read_text().splitlines() if line.startswith("| ") and "---" not in line]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def markdown(tables: Sequence[Table]) -> str:
    lines = [["| " + " | ".join(row) + " |" for row in table] for table in tables]
    return "\n\n".join(
        "\n".join([rows[0], "|---" * len(table[0]) + "|", *rows[1:]]) for rows, table in zip(lines, tables, strict=True)
    )


def main() -> None:
    folder = Path(sys.argv[1])
    step_rows, memory = (
        list(map(json.loads, (folder / name).read_text().splitlines())) for name in ("steps", "memory")
    )
    runs = json.loads((folder / "kernels").read_text())["benchmarks"]
    kernels = {run["run_name"]: run["bytes_per_second"] for run in runs if run.get("aggregate_name") == "median"}
    steps = Steps(step_rows)
    peaks = [
        [r["workload"], r["contender"], f"{r['peak_mib']:.0f}", f"{r['idle_mib']:.0f}"]
        for r in memory
        if r["kind"] == "peak"
    ]
    sections = {
        "targets": [targets(steps, memory, kernels)],
        "steps": [steps.table("ms", dtype) for dtype in DTYPES],
        "traffic": [steps.table("socket_bytes", "bfloat16")],
        "memory": [[["Workload", "Contender", "Peak above idle", "Idle"], *peaks]],
        "kernels": [
            [["Kernel", "GB a second"], *([name, f"{speed / 1e9:.1f}"] for name, speed in sorted(kernels.items()))]
        ],
    }
    sections |= {name: [table_in(folder / name)] for name in PRINTED}
    page = PAGE.read_text()
    for name, tables in sections.items():
        page = re.sub(
            f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", markdown(tables) + "\n", page, count=1, flags=re.DOTALL
        )
    PAGE.write_text(page)
    plot(steps)
    print(markdown(sections["targets"]))


if __name__ == "__main__":
    main()
