"""Writes the results of `make bench` into docs/performance.md, with its plot. Usage: report.py RESULTS_FOLDER"""

import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from contenders import DDP, FLOOR, FSDP2, OURS, OURS_GLOO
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

    def table(self, dtype: str) -> Table:
        cases = [case for case in self.cases if case[1] == dtype]
        cells = {name: [self.rows.get((*case, name), {}).get("ms") for case in cases] for name in self.names}
        body = [
            [name, *("" if cell is None else summary(cell) for cell in row)] for name, row in cells.items() if any(row)
        ]
        return [[dtype, *(case[0] for case in cases)], *body]


def ratios(steps: Steps, memory: Rows, kernels: dict[str, float]) -> Table:
    in_fp32, in_bf16 = ([(workload, dtype) for workload in WORKLOADS] for dtype in DTYPES)
    peaks = {(row["workload"], row["contender"]): row for row in memory if row["kind"] == "peak"}
    pairs = [(row, peaks[workload, FSDP2]) for (workload, name), row in peaks.items() if name == OURS]
    long = next(row for row in memory if row["kind"] == "long")
    base, *grown = (row for row in memory if row["kind"] == "growth")
    sent = [[steps.rows[(*case, name)]["gradient_bytes"] for name in (OURS_GLOO, FSDP2)] for case in in_bf16[:2]]
    speeds = [kernels[name] for name in ("cast to bf16", "fold of two fp32", "fold of two bf16")]
    measures = {
        "Overhead in shared memory, over FSDP2's: small, large layers": [steps.overhead(c, OURS) for c in in_fp32[:2]],
        "The same on Gloo": [steps.overhead(case, OURS_GLOO) for case in in_fp32[:2]],
        "Step over DDP's: small layers, large layers, compute-bound": [
            steps.ms(case, OURS) / steps.ms(case, DDP) for case in in_fp32
        ],
        "Peak memory above idle, over FSDP2's: fp32, bf16": [a["peak_mib"] / b["peak_mib"] for a, b in pairs],
        "The same with torch's own memory": [
            (a["peak_mib"] + a["idle_mib"]) / (b["peak_mib"] + b["idle_mib"]) for a, b in pairs
        ],
        "Memory after 500 more steps, over before": [
            (long["late_mib"] + long["idle_mib"]) / (long["early_mib"] + long["idle_mib"])
        ],
        "Gradient bytes in bf16, over FSDP2's: small, large layers": [ours / theirs for ours, theirs in sent],
        "Cast, fp32 fold, bf16 fold: speed over a plain copy's": [speed / kernels["plain copy"] for speed in speeds],
    }
    for title, key in (
        ("Time to wrap, with ten times the layers, and ten times the parameters", "wrap_ms"),
        ("The same for a step", "step_ms"),
        ("The same for peak memory", "peak_mib"),
    ):
        measures[title] = [row[key] / base[key] for row in grown]
    rows = [[title, ", ".join(f"{value:.2f}" for value in values)] for title, values in measures.items()]
    return [["Measure", "Ratio"], *rows]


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
    sections = {"ratios": [ratios(steps, memory, kernels)], "steps": [steps.table(dtype) for dtype in DTYPES]}
    sections |= {name: [table_in(folder / name)] for name in PRINTED}
    page = PAGE.read_text()
    for name, tables in sections.items():
        page = re.sub(
            f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", markdown(tables) + "\n", page, count=1, flags=re.DOTALL
        )
    PAGE.write_text(page)
    plot(steps)
    print(markdown(sections["ratios"]))


if __name__ == "__main__":
    main()
