"""Pairs the tensors of runs that may wrap or tie one model differently, and feeds them to the engine's comparison."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping

import torch

from ... import _C
from .. import hardware
from .files import follow_file_names, open_run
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
    _match_names(runs)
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
    for names, *evidence in _broken_ties(runs):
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


# What PEFT puts inside names.
_ADAPTING = re.compile(r"(?<=\.)(base_layer|default)\.")
_MOST_WRAPPERS = 4
_MOST_TIES_TRIED = 8


def _match_names(runs: list[Run]) -> None:
    """Drops what a trainer's or PEFT's wrapping has added, where the runs then have more names in common."""
    for other in runs[1:]:
        best = max(
            itertools.product(_renamings(runs[0]), _renamings(other)),
            key=lambda pair: len(pair[0][1] & pair[1][1]),
        )
        matched = runs[: runs.index(other)]
        for group, (rename, names) in zip((matched, [other]), best, strict=True):
            if names != group[0].tensors.keys():
                example = next(name for name in group[0].tensors if rename(name) != name)
                group[0].notes.append(
                    f"In {group[0].label}, names such as '{example}' are read as '{rename(example)}'."
                )
                for run in group:
                    run.rename(rename)


def _renamings(run: Run) -> Iterator[tuple[Callable[[str], str], set[str]]]:
    """Those that keep names apart, the least change first."""
    middle = sorted(run.tensors)[len(run.tensors) // 2].split(".")[:-1]
    prefixes = ["".join(f"{part}." for part in middle[:count]) for count in range(min(len(middle), _MOST_WRAPPERS) + 1)]
    for prefix, is_adapted in itertools.product(prefixes, (False, True)):

        def rename(name: str, prefix: str = prefix, is_adapted: bool = is_adapted) -> str:
            return (_ADAPTING.sub("", name) if is_adapted else name).removeprefix(prefix)

        # A wrapper holds the whole model, and has no number.
        wraps = 10 * sum(name.startswith(prefix) for name in run.tensors) >= 9 * len(run.tensors)
        names = set(map(rename, run.tensors))
        if wraps and not re.search(r"(^|\.)\d+\.", prefix) and len(names) == len(run.tensors):
            yield rename, names


def _broken_ties(runs: tuple[Run, Run]) -> Iterator[tuple[list[str], int, bool, float]]:
    """As `Comparison.add_broken_tie` takes them."""
    if any(run.holds_weights for run in runs):
        return
    for place, (untied, tied) in enumerate((runs, runs[::-1])):
        own, others = (run.tensors.keys() - run.aliases for run in (untied, tied))
        recorded = [tie for tie in tied.ties if len(own.intersection(tie)) > 1 and tie not in untied.ties]
        # With no record, a head that only one run has may be the other's table.
        tables = sorted(name for name in own & others if re.search("emb|wte|tok|shared|table", name.lower()))
        guessed = [[table, head] for head in sorted(own - others)[:2] for table in tables]
        for names in recorded or guessed[:_MOST_TIES_TRIED]:
            whole = next((tied.tensors[name]() for name in names if name in others), None)
            parts = [untied.tensors[name]() for name in names if name in own]
            if whole is not None and all(part is not None and part.shape == whole.shape for part in parts):
                wide = torch.promote_types(whole.dtype, torch.float32)
                total = sum(part.to(wide) for part in parts if part is not None)
                is_recorded = names in recorded and untied.ranks > 0
                yield names, place, is_recorded, _C.relative_error(whole, torch.as_tensor(total))
