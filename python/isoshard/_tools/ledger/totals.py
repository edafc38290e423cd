"""Adds up the ranks' fingerprints of a step, in two rounds whose messages do not grow with the ranks."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from ... import _C
from .file import BY_MICRO_BATCH, BY_PARAMETER, Header, Record
from .watching import OnHost, Shards, Taken

PURPOSE = "the ledger"


@dataclass
class OwnStep:
    """What one rank has seen of a step."""

    number: int | None  # Only reproducible mode counts steps.
    taken: list[Taken] = field(default_factory=list)
    # By micro-batch: this rank's number among those that share them.
    ranks: dict[int, int] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)
    has_filler: bool = False
    steps_before: int | None = None  # By the optimizer's count. It is read only in a ledger's first step.


@dataclass
class Outcome:
    record: Record
    has_fillers: bool
    # For each forward whose outputs were fingerprinted: its inputs, its outputs, and the rank in the job.
    forwards: list[tuple[int, int, int]]
    corruption: str | None


class Totals:
    def __init__(self) -> None:
        self.set_up: dict[str, str] = {}  # This rank's, for the next header.
        self._header = Header([], {}, False)
        self._places: dict[str, int] = {}
        self._indices: dict[Shards, np.ndarray] = {}

    def add_up(self, engine: _C.Engine, step: OwnStep, on_host: OnHost, failure: str | None) -> Outcome:
        """Collective. If any rank has a `failure`, all raise it."""
        arrays = list(on_host.arrays())
        new = [each.shards for each, _ in arrays if each.shards is not None and each.shards not in self._indices]
        own = [bool(new), max(step.ranks, default=-1) + 1, step.has_filler, failure, _forwards_in(arrays, engine.rank)]
        have_new, counts, have_fillers, failures, forwards = zip(*_distinct(engine, own), strict=True)
        if failure := next(filter(None, failures), None):
            raise RuntimeError(failure)
        if any(have_new):
            self._lay_out(engine, new, step.number is not None)

        sums = {name: np.zeros(len(self._places), np.int64) for name in BY_PARAMETER}
        sums |= {name: np.zeros(max(counts), np.int64) for name in (*BY_MICRO_BATCH, "ranks", "runners")}
        sums["imbalance"] = np.zeros(1, np.int64)
        for k, rank in step.ranks.items():
            sums["ranks"][k], sums["runners"][k] = rank, 1
        for each, values in arrays:
            self._add(each, values, sums)
        joined = np.array(engine.add_up(PURPOSE, np.concatenate(list(sums.values())).tolist()))
        sums = dict(zip(sums, np.split(joined, np.cumsum([len(each) for each in sums.values()])), strict=False))

        ranks = (sums["ranks"] // np.maximum(sums["runners"], 1)).tolist()
        fingerprints = {name: sums[name].astype(np.uint32) for name in (*BY_PARAMETER, *BY_MICRO_BATCH)}
        record = Record(step.number or 0, self._header, fingerprints, ranks, step.rates)
        corruption = _unlike_replicas(engine, arrays) if sums["imbalance"][0] else None
        return Outcome(record, any(have_fillers), [tuple(each) for own in forwards for each in own], corruption)

    def _add(self, taken: Taken, values: np.ndarray, sums: dict[str, np.ndarray]) -> None:
        if taken.array in BY_MICRO_BATCH:
            sums[taken.array][taken.micro_batch] += values.sum() & 0xFFFFFFFF
        if (shards := taken.shards) is None:
            return
        # The parts of quantized parameters follow the parameters.
        indices, values = self._indices[shards], values[: len(shards.names)]
        if taken.array == "terms":
            sums["terms_by_parameter"][indices] += values
        else:
            sums[taken.array][indices] += values * shards.counts
        if taken.array == "weights":
            sums["imbalance"] += values @ shards.balances

    def _lay_out(self, engine: _C.Engine, new: list[Shards], is_reproducible: bool) -> None:
        """A pipeline's stages have parameters of their own."""
        told = _distinct(engine, [[name for shards in dict.fromkeys(new) for name in shards.names], self.set_up])
        set_up: dict[str, dict[str, None]] = defaultdict(dict)
        for names, facts in told:
            for name in names:
                self._places.setdefault(name, len(self._places))
            for fact, value in facts.items():
                set_up[fact][value] = None
        joined = {fact: "; ".join(values) for fact, values in set_up.items()}
        self._header = Header(list(self._places), joined, is_reproducible)
        self._indices |= {shards: np.array([self._places[name] for name in shards.names], int) for shards in new}


def _distinct(engine: _C.Engine, message: object) -> list[list]:  # type: ignore[type-arg]
    return [json.loads(text) for text in dict.fromkeys(engine.share(PURPOSE, json.dumps(message).encode()))]


def _forwards_in(arrays: list[tuple[Taken, np.ndarray]], rank: int) -> list[tuple[int, int, int]]:
    sums: dict[int | None, Counter[str]] = defaultdict(Counter)
    for each, values in arrays:
        if each.array in ("given", "returned"):
            sums[each.micro_batch][each.array] += int(values.sum())
    return [(forward["given"], forward["returned"], rank) for forward in sums.values()]


def _unlike_replicas(engine: _C.Engine, arrays: list[tuple[Taken, np.ndarray]]) -> str:
    """Collective."""
    own: Counter[str] = Counter()
    for each, values in arrays:
        if each.array == "weights" and each.shards is not None:
            own.update({json.dumps(h): v for h, v in zip(each.shards.holders, values.tolist(), strict=True) if h})
    by_holder: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, text in enumerate(engine.share(PURPOSE, json.dumps(own).encode())):
        for holder, value in json.loads(text).items():
            by_holder[holder][rank] = value
    holder, by_rank = next(item for item in by_holder.items() if len(set(item[1].values())) > 1)
    return f"the replicas of '{json.loads(holder)[0]}' hold different weights. {blame(by_rank)}"


def minority_ranks(by_rank: dict[int, int]) -> list[int] | None:
    """The ranks that differ from a majority, if there is one."""
    ((usual, count),) = Counter(by_rank.values()).most_common(1)
    return [rank for rank, value in by_rank.items() if value != usual] if 2 * count > len(by_rank) else None


def blame(by_rank: dict[int, int]) -> str:
    if faulty := minority_ranks(by_rank):
        return f"{listed(faulty).capitalize()} {'differ' if faulty[1:] else 'differs'} from the majority."
    return f"No majority says which of {listed(list(by_rank))} is right."


def listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
