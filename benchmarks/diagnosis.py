"""How often `isoshard compare` names a planted fault, and how often it raises a false alarm.

    torchrun --nproc-per-node 2 benchmarks/diagnosis.py [--set fit]

The rules' constants were chosen on the "fit" set. Report the "held-out" one.
"""

import argparse
import itertools
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

import isoshard
from architectures import SETS
from planted_faults import CAUSES, HEALTHY, Case
from workloads import print_row

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def is_named(report: isoshard.Report, fault: str, victim: str | None) -> bool:
    """The first finding is the planted one, and a fault in one parameter accuses no other."""
    findings = report.findings
    if not findings or findings[0].cause != CAUSES[fault]:
        return False
    if fault == "narrow-embedding":
        return all(finding.layer == "Embedding" for finding in findings)
    return victim is None or [finding.name for finding in findings] == [victim]


def judge(case: Case, victims: dict[str, str], tried: Counter[str], right: Counter[str]) -> None:
    def file(name: str) -> Path:
        return case.folder / f"{name}.safetensors"

    faults = [("ddp", fault) for fault in CAUSES if file(fault).exists()]
    for first, second in [*itertools.combinations(HEALTHY, 2), *faults]:
        report = isoshard.compare(file(first), file(second))
        kind = "healthy" if second in HEALTHY else second
        is_right = report.ok if second in HEALTHY else is_named(report, second, victims.get(second))
        tried[kind] += 1
        right[kind] += is_right
        if not is_right:
            print(f"Wrong: {case.folder.name}, {second} against {first}. {report.summary[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", choices=list(SETS), default="held-out")
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the dumps")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    tried: Counter[str] = Counter()
    right: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        cases = itertools.product(SETS[arguments.set].items(), arguments.depths, DTYPES)
        for seed, ((name, architecture), depth, dtype) in enumerate(cases):
            folder = (arguments.keep or Path(scratch)) / f"{name}-{depth}-{dtype}"
            case = Case(architecture, depth, dtype, seed, folder)
            victims = case.dump_all()
            if dist.get_rank() == 0:
                judge(case, victims, tried, right)
    print_row("Run", "Pairs", "Judged rightly")
    for kind, count in tried.items():
        print_row(kind, str(count), str(right[kind]))
    print_row("all faults", str(tried.total() - tried["healthy"]), str(right.total() - right["healthy"]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
