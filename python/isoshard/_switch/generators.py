"""Lends the global generators to a micro-batch, and records what the script draws from them at other times."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .._training import seeds
from .run import Run

# By when they were made, and then by library: a number that differs between ranks if the draws did.
Draws = dict[str, dict[str, int]]


@dataclass
class Bookmark:
    """How the generators stood before an evaluation."""

    draws: Draws
    states: seeds.States | None  # The script's, unless they were lent.
    seedings: int
    for_data: seeds.States | None  # As they were, if they had been seeded for a batch.


class Generators:
    """Outside a micro-batch they are the script's own, since it may count on all ranks drawing alike there."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.are_lent = self.are_seeded_for_data = False
        self.is_setting_up = True
        seeds.seed_all(run.seed)
        self._scripts_states = seeds.States()  # As they were at the last look.
        self._draws: Draws = {}
        self._seedings = self._lent_seed = 0
        self._early_evaluations = 0  # This step's that came between a batch and its forward.
        # Where the last evaluation began, and where it ended.
        self._evaluated: tuple[Bookmark, seeds.States] | None = None

    def lend(self, seed: int, *, is_for_data: bool = False) -> None:
        self._look()
        self.are_lent, self.are_seeded_for_data, self._lent_seed = True, is_for_data, seed
        seeds.seed_all(seed)

    def has_drawn_since_lending(self) -> bool:
        now = seeds.States()
        with seeds.restoring(now):
            seeds.seed_all(self._lent_seed)
            return now.has_moved()

    def give_back(self) -> None:
        if self.are_lent:
            self._scripts_states.restore()
        self.are_lent = self.are_seeded_for_data = False

    def start_step(self, seed: int) -> None:
        self.give_back()
        seeds.seed_all(seed)
        self._scripts_states, self._draws, self._early_evaluations = seeds.States(), {}, 0

    def file_draws(self, when: str) -> None:
        """Records the draws since the last call under that name."""
        self._look()
        if recent := self._draws.pop("recent", None):
            self._draws.setdefault(when, {}).update(recent)

    def draws(self) -> Draws:
        """This step's so far."""
        self._look()
        return {when: dict(draws) for when, draws in self._draws.items()}

    def begin_evaluation(self) -> Bookmark:
        draws, for_data = self.draws(), seeds.States() if self.are_seeded_for_data else None
        bookmark = Bookmark(draws, None if self.are_lent else self._scripts_states, self._seedings, for_data)
        if for_data is not None:
            self._early_evaluations += 1
            seeds.seed_all(seeds.derive("evaluation", self._early_evaluations, *self._scripts_states.digests.values()))
        last, reached = self._evaluated or (None, None)
        # A second evaluation goes on from the first, so that it draws other numbers.
        if reached and last and last.states is bookmark.states and last.seedings == self._seedings:
            self._become(reached)
        return bookmark

    def end_evaluation(self, bookmark: Bookmark) -> None:
        """It leaves no trace, since one rank may have run it alone, and a resumed run may not repeat it."""
        self._look()
        self._draws = bookmark.draws
        if bookmark.for_data is not None and (self.are_seeded_for_data or not self.are_lent):
            self.are_lent = self.are_seeded_for_data = True
            bookmark.for_data.restore()
        if bookmark.states is not None and bookmark.seedings == self._seedings:
            self._evaluated = bookmark, self._scripts_states
            self._become(bookmark.states)

    @contextmanager
    def seeding(self) -> Iterator[None]:
        self._seedings += not self.are_lent
        with self.overlooking_draws():
            yield

    @contextmanager
    def overlooking_draws(self) -> Iterator[None]:
        self._look()
        try:
            yield
        finally:
            if not self.are_lent and self._scripts_states.has_moved():
                self._scripts_states = seeds.States()

    def _become(self, states: seeds.States) -> None:
        self._scripts_states = states
        if not self.are_lent:
            states.restore()

    def _look(self) -> None:
        if self.are_lent or seeds.will_be_restored():
            return
        if (now := seeds.States()).is_like(self._scripts_states):
            return
        for library, digest in now.digests.items() - self._scripts_states.digests.items():
            self._scripts_states = now
            # In set-up, rank 0 often does more than the others, so only the seeds are compared.
            seed = self._run.own_seeds.get(library, 0)
            name, value = (f"{library} {seed}", 0) if self.is_setting_up else (library, digest)
            self._draws.setdefault("recent", {})[name] = value
