"""Which loaders' batches each micro-batch was made from."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from .findings import Finding

DEAL_IT = "Give the DataLoader a plain DistributedSampler, which isoshard deals, or loop over isoshard.micro_batches."


@dataclass(eq=False)
class Pass:
    """One pass over a loader."""

    # Whether batch i of one rank's pass goes to rank i mod W.
    is_dealt: bool
    # These count once a batch is trained on, by a loop that expects each rank to have its own.
    findings: list[Finding] = field(default_factory=list)
    # What the ranks must agree on, by name.
    facts: dict[str, object] = field(default_factory=dict)
    # The rank and the number of ranks that its DistributedSampler is for, if it has one.
    place: tuple[int, int] | None = None
    # By a batch's number from 1, for the waves that leave some ranks without one: whether this rank's is a filler.
    short_waves: dict[int, bool] = field(default_factory=dict)
    place_after: Callable[[int], int] | None = None  # In one rank's pass, after so many of this rank's batches.
    has_ended: bool = False
    has_trained: bool = False
    has_ended_set_up: bool = False
    was_evaluated: bool = False
    was_drawn_for: bool = False  # Between two batches, with no forward.
    # Batches: those given out, those taken by a micro-batch, this step's that wait for one, and the newest of these.
    given: int = 0
    taken: int = 0
    waiting: int = 0
    new: int = 0
    # Those that the script has skipped after a resume, and those that it would have to, if the checkpoint says.
    skipped: int = 0
    to_skip: int = 0
    had_spare: bool = False  # Whether the last step left one over.
    # A tensor of each batch since a resume. A script that skips to where it was lets go of them.
    since_resume: "list[weakref.ref[Tensor]]" = field(default_factory=list)

    def note_short_wave(self, is_filler: bool) -> None:
        """For the batch that is about to be given out."""
        self.short_waves[self.given + 1] = is_filler

    def take_all(self) -> None:
        self.taken, self.skipped, self.waiting, self.new = self.given, 0, 0, 0

    @property
    def last_taken(self) -> int:
        """That batch's number, from 1."""
        return self.taken + self.skipped

    @property
    def is_divided(self) -> bool:
        """Whether each rank gets other batches."""
        return self.is_dealt if self.place is None else self.place[1] > 1


class Intake:
    def __init__(self) -> None:
        self._passes: dict[Pass, None] = {}
        self._last_taken: list[Pass] = []

    @property
    def waiting(self) -> list[Pass]:
        return [each for each in self._passes if each.waiting]

    @property
    def has_new_batch(self) -> bool:
        return any(each.new for each in self._passes)

    def note_batch(self, source: Pass) -> None:
        self._passes[source] = None
        source.given, source.waiting, source.new = source.given + 1, source.waiting + 1, source.new + 1

    def note_end(self, source: Pass, is_whole: bool) -> None:
        """A pass that is dropped half-way, or that nobody has trained on, may have been only a look at the data."""
        is_an_evaluations = source.was_evaluated and not source.has_trained
        if not source.has_ended and (not is_whole or not source.is_dealt or is_an_evaluations):
            self._forget(source)
        source.has_ended = True

    def note_evaluation(self) -> None:
        for source in [each for each in self._passes if not each.has_trained]:
            source.was_evaluated = True
            if source.has_ended or not source.is_dealt:
                self._forget(source)

    def next_sources(self) -> list[Pass]:
        """A loop that reads ahead has its last batch before that one's micro-batch."""
        return self.waiting or [each for each in self._last_taken if each.has_ended and each.taken < each.given]

    def take(self) -> list[Pass]:
        """For a micro-batch that begins."""
        self._last_taken = self.next_sources()
        for source in self._last_taken:
            skipped = sum(tensor() is None for tensor in source.since_resume[:-1])
            source.taken, source.waiting, source.new = source.taken + 1, max(0, source.waiting - 1 - skipped), 0
            # A loop that reads ahead may have let go of one more, which it has not skipped.
            if source.since_resume:
                source.skipped += skipped - (skipped == source.to_skip + 1)
            source.since_resume.clear()
        return self._last_taken

    def take_all(self) -> list[Pass]:
        """For a loop that does not take one batch for each micro-batch."""
        sources, self._last_taken = self.waiting, []
        for source in sources:
            source.take_all()
        return sources

    def spare_batches(self) -> Iterator[Finding]:
        """One step may have some, since a loop may read ahead or skip to where it was. The next may not."""
        if any(each.is_dealt and each.had_spare and each.waiting > each.new for each in self._passes):
            cause = "the loop reads more batches than it has micro-batches, so ranks put other batches together"
            yield Finding(cause, "Take one batch from each loader for each micro-batch.", allow="loader")

    def end_step(self) -> None:
        for source in self._passes:
            source.had_spare, source.waiting = source.waiting > source.new, source.new
        self._passes = {each: None for each in self._passes if each.new}

    def _forget(self, source: Pass) -> None:
        source.take_all()
        self._passes.pop(source, None)
