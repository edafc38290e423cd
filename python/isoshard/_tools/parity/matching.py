"""Pairs the tensors of runs that wrap, or tie, one model in different ways."""

import itertools
import re
from collections.abc import Callable, Iterator

import torch

from ... import _C
from .runs import Run

# What PEFT puts inside names.
_ADAPTING = re.compile(r"(?<=\.)(base_layer|default)\.")
_MOST_WRAPPERS = 4
_MOST_TIES_TRIED = 8


def match_names(runs: list[Run]) -> None:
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


def broken_ties(runs: tuple[Run, Run]) -> Iterator[tuple[list[str], int, bool, float]]:
    """As `Comparison.add_broken_tie` takes them."""
    if any(run.holds_weights for run in runs):
        return
    for place, (untied, tied) in enumerate((runs, runs[::-1])):
        own, others = (run.tensors.keys() - run.aliases for run in (untied, tied))
        recorded = [tie for tie in tied.ties if len(own.intersection(tie)) > 1 and tie not in untied.ties]
        # With no record, a head that only one run has may be the other's table.
        guessed = [
            [name, head] for head in sorted(own - others)[:2] for name in sorted(filter(_is_table, own & others))
        ]
        for names in recorded or guessed[:_MOST_TIES_TRIED]:
            whole = next((tied.tensors[name]() for name in names if name in others), None)
            parts = [untied.tensors[name]() for name in names if name in own]
            if whole is not None and all(part is not None and part.shape == whole.shape for part in parts):
                wide = torch.promote_types(whole.dtype, torch.float32)
                total = sum(part.to(wide) for part in parts if part is not None)
                is_recorded = names in recorded and untied.ranks > 0
                yield names, place, is_recorded, _C.relative_error(whole, torch.as_tensor(total))


def _is_table(name: str) -> bool:
    return bool(re.search("emb|wte|tok|shared|table", name.lower()))
