"""What one rank has seen of a step. agreement.py compares that between the ranks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from .agreement import Report
from .findings import Finding
from .generators import Draws
from .intake import Intake, Pass
from .unmarked import DRAWS_AHEAD, STRAY_FORWARD, Guess, drawing


class Evidence:
    def __init__(self) -> None:
        self.micro_batches = 0  # Those that have had a backward, without fillers.
        self._facts: defaultdict[str, list[object]] = defaultdict(list)
        # The rest is about micro-batches that nothing has marked.
        self._guesses: list[Guess] = []  # The first two tell how the loop goes.
        self._has_drawn_ahead = False

    def note_micro_batch(self, is_filler: bool, guess: Guess | None, sources: Iterable[Pass]) -> None:
        """Call it after the first backward, which shows that the micro-batch is for training."""
        self.micro_batches += not is_filler
        for source in sources:
            self._has_drawn_ahead |= source.was_drawn_for and guess is not None
            self.note_pass(source)
        if guess is not None and len(self._guesses) < 2:
            self._guesses.append(guess)

    def note_pass(self, source: Pass) -> None:
        for name, fact in source.facts.items() if not source.has_trained else ():
            self._facts[name].append(fact)
        source.has_trained = True

    def findings(self, draws: Draws, intake: Intake) -> Iterator[Finding]:
        if self._has_drawn_ahead:
            yield DRAWS_AHEAD
        yield from (drawing(when) for when in draws if when.startswith("between"))
        if self._guesses:
            yield from intake.spare_batches()
        # A forward that every micro-batch has, as a teacher's, is the same on any number of ranks.
        strays = [any(each.has_effect and not each.is_reached for each in guess.forwards) for guess in self._guesses]
        if strays in ([True], [True, False]):
            yield STRAY_FORWARD

    def report(self, draws: Draws, facts: dict[str, object], last_k: int) -> Report:
        return Report(
            self.micro_batches,
            last_k,
            facts | self._facts,
            draws,
            checks_set_up=not all(guess.is_from_loader for guess in self._guesses),
            begins_unseeded=[guess.was_seeded_for_data for guess in self._guesses] in ([False], [False, True]),
            inputs=[hash(tuple(guess.inputs)) for guess in self._guesses if guess.inputs],
        )
