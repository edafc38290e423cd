"""Lends the global generators to a micro-batch, and records what the script draws from them at other times."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from .._training import seeds
from .run import Run

# By when they were made, and then by library: a number that differs between ranks if the draws did.
Draws = dict[str, dict[str, int]]


class Generators:
    """Outside a micro-batch they are the script's own, since it may count on all ranks drawing alike there."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.are_lent = self.are_seeded_for_data = False
        self.is_setting_up = True
        seeds.seed_all(run.seed)
        self._scripts_states = seeds.States()  # As they were at the last look.
        self._draws: Draws = {}

    def lend(self, seed: int, *, is_for_data: bool = False) -> None:
        self._look()
        self.are_lent, self.are_seeded_for_data = True, is_for_data
        seeds.seed_all(seed)

    def give_back(self) -> None:
        if self.are_lent:
            self._scripts_states.restore()
        self.are_lent = self.are_seeded_for_data = False

    def start_step(self, seed: int) -> None:
        self.give_back()
        seeds.seed_all(seed)
        self._scripts_states, self._draws = seeds.States(), {}

    def file_draws(self, when: str) -> None:
        """Records the draws since the last call under that name."""
        self._look()
        if recent := self._draws.pop("recent", None):
            self._draws.setdefault(when, {}).update(recent)

    def draws(self) -> Draws:
        """This step's so far."""
        self._look()
        return copy.deepcopy(self._draws)

    def forget_draws_since(self, draws: Draws) -> None:
        self._look()
        self._draws = draws

    @contextmanager
    def overlooking_draws(self) -> Iterator[None]:
        self._look()
        try:
            yield
        finally:
            if not self.are_lent:
                self._scripts_states = seeds.States()

    def _look(self) -> None:
        if self.are_lent or seeds.will_be_restored():
            return
        before, self._scripts_states = self._scripts_states, seeds.States()
        for library, digest in self._scripts_states.digests.items() - before.digests.items():
            # In set-up, rank 0 often does more than the others, so only the seeds are compared.
            seed = self._run.own_seeds.get(library, 0)
            name, value = (f"{library} {seed}", 0) if self.is_setting_up else (library, digest)
            self._draws.setdefault("recent", {})[name] = value
