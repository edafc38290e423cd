"""Gives each pass over a loader a seed of its own, and the same one after a resume."""

import itertools
import weakref
from collections import defaultdict

from .._training.seeds import derive
from .intake import Pass
from .run import Run


class PassSeeds:
    """Loaders are told apart by their number of samples, which is the same on every rank and in every process."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._by_epoch: set[int] = set()
        self._by_step: set[int] = set()
        self._open = weakref.WeakKeyDictionary[Pass, tuple[int, int, int]]()  # The samples, batches and seed of each.
        self.resumed_places: dict[int, int] | None = None  # By seed, in the first step after a resume that has them.
        self._resumed: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, source: Pass, samples: int, batches: int, epoch: int | None, is_evaluating: bool, seed: int) -> int:
        """A sampler's epoch is the same after a resume in the middle of one. Without it, the checkpoint must tell."""
        used, when = (self._by_step, self._run.step) if epoch is None else (self._by_epoch, epoch)
        purpose, key = "step" if epoch is None else "epoch", (seed, when, samples, is_evaluating)
        seed = next(each for number in itertools.count() if (each := derive(purpose, *key, number)) not in used)
        if epoch is None and not is_evaluating:
            seed = next((each for each in self._resumed[samples] if each not in used), seed)
            self._open[source] = samples, batches, seed
        used.add(seed)
        return seed

    def give_back(self, seed: int) -> None:
        self._by_epoch.discard(seed)
        self._by_step.discard(seed)

    def start_step(self) -> None:
        self._by_step.clear()
        self._resumed.clear()
        self.resumed_places = None

    def unfinished(self) -> list[tuple[int, int]]:
        return [
            (samples, seed)
            for source, (samples, batches, seed) in self._open.items()
            if source.has_trained and not source.has_ended and source.given - source.new < batches
        ]

    def places(self) -> list[tuple[int, int]]:
        """The seed of each unfinished pass that knows its place, and that place."""
        seeds = {seed for _, seed in self.unfinished()}
        passes = ((source, seed) for source, (_, _, seed) in self._open.items() if seed in seeds)
        return [(seed, source.place_after(source.last_taken)) for source, seed in passes if source.place_after]

    def resume(self, unfinished: list[tuple[int, int]], places: list[tuple[int, int]] | None) -> None:
        self.resumed_places = None if places is None else dict(places)
        for samples, seed in unfinished:
            self._resumed[samples].append(seed)
