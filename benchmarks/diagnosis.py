"""How often `isoshard compare` raises a false alarm, misses a planted fault, or names a wrong cause.

    python benchmarks/diagnosis.py [--set fit]

The rules' constants were chosen on the "fit" set. Report the "held-out" one. It downloads pretrained models.
"""

import argparse
import copy
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch

import isoshard
from architectures import SETS, Architecture
from isoshard._tools.parity.comparing import compare_runs
from isoshard._tools.parity.runs import Run
from planted_faults import Case, Fault

OUTCOMES = ("named", "described", "wrongly named", "undecided", "missed", "within noise")

Tally = dict[str, Counter[str]]


def compared(*runs: Run) -> isoshard.Report:
    copies = [copy.copy(run) for run in runs]
    for run in copies:
        run.tensors, run.aliases = dict(run.tensors), set()
    return compare_runs(copies)


def is_undecided(report: isoshard.Report) -> bool:
    return any(each.is_undecided for each in report.parameters)


def outcome_of(fault: Fault, report: isoshard.Report, healthy: isoshard.Report) -> str:
    """A wrong cause counts wherever it stands among the findings, unless it only states a fact."""
    if is_undecided(report):
        return "undecided"
    if report.ok:
        errors, usual = ({each.name: each.relative_error for each in r.parameters} for r in (report, healthy))
        return "missed" if statistics.median(errors[n] - 2 * usual[n] for n in fault.struck) > 0 else "within noise"
    guesses = {each.cause for each in report.findings if each.confidence != "certain"} | {report.findings[0].cause}
    if guesses - {fault.cause, "unexplained"}:
        return "wrongly named"
    return "named" if report.findings[0].cause == fault.cause != "unexplained" else "described"


def judge(label: str, case: Case, tally: Tally) -> None:
    if not case.is_finite:
        return print(f"Left out, since it overflows with no fault planted: {label}", flush=True)
    for first, second in itertools.combinations((case.reference, case.baseline, case.healthy), 2):
        healthy = compared(first, second)
        tally["healthy"]["undecided" if is_undecided(healthy) else "ok" if healthy.ok else "false alarm"] += 1
        if not healthy.ok:
            print(f"False alarm: {label}. {healthy.summary[0]}", flush=True)
    for fault in case.faults():
        outcome = outcome_of(fault, report := compared(case.baseline, fault.run), healthy)
        tally[fault.name][outcome] += 1
        if outcome in ("wrongly named", "missed"):
            print(f"{outcome.capitalize()}: {label}, {fault.name}. {report.summary[0]}", flush=True)


def settings_for(architecture: Architecture) -> Iterator[tuple[int, torch.dtype]]:
    if architecture.pretrained:
        return itertools.product([0], [torch.bfloat16, torch.float32])
    return itertools.product([2, 4, 8], [torch.bfloat16, torch.float16, torch.float32])


def print_table(tally: Tally) -> None:
    healthy = tally.pop("healthy")
    tally["all faults"] = sum(tally.values(), Counter())
    print(f"{healthy['false alarm']} false alarms and {healthy['undecided']} undecided in {healthy.total()} pairs")
    print("| Fault | Pairs |", " | ".join(outcome.capitalize() for outcome in OUTCOMES), "|")
    for name, counts in tally.items():
        print(f"| {name} | {counts.total()} |", " | ".join(str(counts[outcome]) for outcome in OUTCOMES), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", choices=list(SETS), default="held-out")
    counted: Tally = defaultdict(Counter)
    for number, (model, kind) in enumerate(SETS[parser.parse_args().set].items()):
        for place, (depth, dtype) in enumerate(settings_for(kind)):
            judge(f"{model}, depth {depth}, {dtype}", Case(kind, depth, dtype, 10 * number + place), counted)
    print_table(counted)
