"""Feeds two runs to the engine's comparison, one pair of tensors at a time."""

import os
from collections.abc import Callable, Mapping

import torch

from ... import _C
from .. import hardware
from .files import follow_file_names, open_run
from .matching import broken_ties, match_names
from .report import Report
from .runs import ParameterFacts, Run, fill_in_ties

Progress = Callable[[int, int], None]  # Tensors done, of how many.


def compare(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    reference: str | os.PathLike[str] | None = None,
    dtype: torch.dtype | None = None,
    progress: Progress = lambda done, total: None,
    exact: bool = False,
) -> Report:
    """What `isoshard compare` does: judges the gradients or weights in `second` against those in `first`."""
    if exact and reference is not None:
        raise RuntimeError("isoshard: an exact comparison has no use for a reference. Leave one of them out.")
    runs = [open_run(path) for path in (first, second, reference) if path is not None]
    follow_file_names(runs)
    return compare_runs(runs, dtype, progress, exact)


def compare_runs(
    runs: list[Run],
    dtype: torch.dtype | None = None,
    progress: Progress = lambda done, total: None,
    exact: bool = False,
) -> Report:
    """A third run is the reference."""
    match_names(runs)
    fill_in_ties(runs)
    diagnosis = diagnose(runs[0], runs[1], dtype, progress=progress, exact=exact)
    if len(runs) > 2:
        against = [diagnose(runs[2], run, dtype, progress=progress) for run in runs[:2]]
        diagnosis = _C.judge_by_reference(diagnosis, *against)
    if not diagnosis.verdicts:
        raise RuntimeError(
            f"isoshard: neither {runs[0].label} nor {runs[1].label} has any value. Save gradients after the backward, "
            "and before zero_grad."
        )
    report = Report.of(diagnosis, [run.label for run in runs], [note for run in runs for note in run.notes])
    if not report.ok:
        report.summary.extend(hardware.causes_in(runs[0].hardware, runs[1].hardware))
    return report


def diagnose(
    first: Run,
    second: Run,
    dtype: torch.dtype | None,
    healthy_errors: Mapping[str, list[float]] | None = None,
    progress: Progress = lambda done, total: None,
    exact: bool = False,
) -> _C.Diagnosis:
    runs = (first, second)
    sides = [_C.ComparedRun(_as_utf8(run.label), run.ranks, run.layers, run.holds_weights) for run in runs]
    comparison = _C.Comparison(sides[0], sides[1], dtype)
    names = _names_in(first, second)
    for done, name in enumerate(names, 1):
        layer = next((run.parameters[name].layer for run in runs if name in run.parameters), "")
        healthy = (healthy_errors or {}).get(name, [])
        comparison.add(_as_utf8(name), layer, _read(first, name), _read(second, name), healthy)
        progress(done, len(names))
    for names, *evidence in broken_ties(runs):
        comparison.add_broken_tie(list(map(_as_utf8, names)), *evidence)  # type: ignore[arg-type]
    return comparison.diagnose_exactly() if exact else comparison.diagnose()


def _names_in(first: Run, second: Run) -> list[str]:
    """In the model's order, if a dump knows it."""
    saved = first.tensors.keys() | second.tensors.keys()
    aliases = {name for run in (first, second) for tie in run.ties for name in tie[1:]}
    names = dict.fromkeys([*first.parameters, *second.parameters, *first.tensors, *second.tensors])
    return [name for name in names if name in saved or name not in aliases]


def _read(run: Run, name: str) -> _C.ComparedTensor:
    facts = run.parameters.get(name, ParameterFacts())
    values = run.tensors[name]() if name in run.tensors else None
    is_listed = name in run.tensors or name in run.parameters
    return _C.ComparedTensor(values, is_listed, facts.stored_dtype, facts.compute_dtype, facts.weight_hashes)


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
