"""Lends the global generators to a micro-batch, and notices draws where none may be."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._training import seeds

MARK_THEM = "Draw them in the dataset, the collator or the forward, or loop over isoshard.micro_batches."


class Generators:
    """Outside a micro-batch they are the script's own, since it may count on all ranks drawing alike there."""

    def __init__(self) -> None:
        self._scripts_states: seeds.States | None = None
        self.are_seeded_for_data = False
        self.snapshot: seeds.TorchStates | None = None  # Since it was taken, nothing should have drawn.

    @property
    def are_lent(self) -> bool:
        return self._scripts_states is not None

    def lend(self, seed: int, *, is_for_data: bool = False) -> None:
        self._scripts_states = self._scripts_states or seeds.States()
        self.are_seeded_for_data = is_for_data
        seeds.seed_all(seed)

    def give_back(self) -> None:
        if self._scripts_states is not None:
            self._scripts_states.restore()
        self._scripts_states, self.are_seeded_for_data = None, False

    def take_draws(self) -> str | None:
        """Names a generator that has moved on since the snapshot, and drops the snapshot."""
        snapshot, self.snapshot = self.snapshot, None
        return None if snapshot is None else snapshot.drawn_from()

    def require_no_draws(self, when: str) -> None:
        if name := self.take_draws():
            raise RuntimeError(
                f"isoshard: the script draws from {name}'s random number generator {when}, so the numbers would depend "
                f"on the rank count. {MARK_THEM}"
            )

    @contextmanager
    def allowing_draws(self) -> Iterator[None]:
        was_unchanged = self.snapshot is not None and self.snapshot.drawn_from() is None
        try:
            yield
        finally:
            if was_unchanged and self.snapshot is not None:
                self.snapshot = type(self.snapshot)()
