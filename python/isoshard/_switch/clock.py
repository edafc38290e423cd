"""Tells where micro-batches and steps begin and end, and seeds the generators by that.

    the script's generators --a loader's batch--> "data" --the first forward--> "forward" --its backward--> the script's

Within a micro-batch, every draw follows from the run's seed, the step and k.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer

from .._torch.pytrees import tensors_in
from .._training import dealer, seeds
from .._training.fetching import is_beside_training
from .._wrap.runtime.model import live_units, named_units
from .._wrap.runtime.unit import Unit
from . import agreement, step_size, unmarked
from .buffers import Buffers
from .dealing import Turn
from .evidence import Evidence
from .findings import Finding, Findings
from .generators import Bookmark, Generators
from .intake import Intake, Pass
from .loop_checks import LoopChecks, Loops
from .pass_seeds import PassSeeds
from .run import Run
from .unmarked import Guess

_READS_GRADIENTS = Finding(
    "a micro-batch has several backwards and reads `.grad`, which holds other micro-batches' gradients too",
    "Take the micro-batch's own gradient from torch.autograd.grad.",
    allow="gradients",
)
_READ_FOR_ONE_RANK = Finding(
    "a loop over micro_batches uses batches that a DistributedSampler has given to one rank alone",
    "Give that sampler num_replicas=1 and rank=0, so that every rank reads all of the step's batches.",
    allow="loader",
)


@dataclass
class MicroBatch:
    k: int  # Counted through all of the step's loops.
    guess: Guess | None = None  # A micro-batch that is marked has none.
    opener: Unit | None = None  # Whose forward came first.
    backwards: int = 0
    is_filler: bool = False
    is_a_trainers: bool = False
    is_scaled: bool = False  # By a GradScaler.
    shows_gradients: bool = False  # It is one of a trainer's step, whose `.grad` has the sum so far.
    overlaps: bool = False  # It stands for all the micro-batches of a pipeline's schedule.
    sources: list[Pass] = field(default_factory=list)


@dataclass
class _Step:
    """This rank's part of it."""

    waves: int = 0  # Micro-batches that have ended.
    has_agreed: bool = False
    is_checked: bool = False  # Since its last backward.
    count: int = 0  # Of all ranks, once it is checked.
    short_wave: int | None = None  # One in which some ranks have fillers.
    filler_wave: int | None = None
    began_with_a_draw: bool = False  # Between its first batch and that one's forward. Only a pass's first looks.
    has_scheduled: bool = False  # A scheduler has stepped since its first backward.
    forwards_without_graph: int = 0
    penalties: int = 0  # Backwards that have reached a shard directly.
    evidence: Evidence = field(default_factory=Evidence)


@dataclass
class Evaluation:
    """How things stood when a model was put in eval mode."""

    bookmark: Bookmark
    micro_batch: MicroBatch | None
    has_run: bool = False


class Clock:
    def __init__(self, run: Run, allow: Iterable[str]) -> None:
        self.after_step: list[Callable[[Optimizer, int], None]] = []  # Each gets the step's number of micro-batches.
        self.restart(run, allow)

    def restart(self, run: Run, allow: Iterable[str]) -> None:
        self.findings, self.run = Findings(allow), run
        self.steps_seen = 0  # By this process.
        self.has_pipelined = False
        self.loops, self.pass_seeds = Loops(), PassSeeds(run)
        self.step = _Step()
        self.current: MicroBatch | None = None
        self.generators, self.intake, self.buffers = Generators(run), Intake(), Buffers()
        self._lender: Pass | None = None  # Whose batch the generators were last seeded for.
        self.evaluations = weakref.WeakKeyDictionary[Unit, Evaluation]()  # Begun since the last backward.

    @property
    def wave(self) -> int:
        return self.step.waves

    @property
    def next_wave(self) -> int:
        return self.step.waves + (self.current is not None and self.current.backwards > 0)

    @property
    def has_gradients(self) -> bool:
        """Whether this step has had a backward."""
        return self.next_wave > 0

    @property
    def has_trained(self) -> bool:
        return self.has_gradients or self.steps_seen > 0

    @property
    def is_checked(self) -> bool:
        return self.step.is_checked

    @property
    def is_marked(self) -> bool:
        return self.current is not None and self.current.guess is None

    @property
    def is_in_a_trainers_micro_batch(self) -> bool:
        return self.current is not None and self.current.is_a_trainers

    @property
    def opener(self) -> Unit | None:
        return None if self.current is None else self.current.opener

    @property
    def unit_before_backward(self) -> Unit | None:
        """Whose forward has begun a micro-batch of the script's own, if that still waits for its backward."""
        current = self.current
        if current is None or current.opener is None or current.backwards:
            return None
        return None if current.opener.model.root in self.evaluations or self.run.ranks == 1 else current.opener

    @property
    def has_stray_forward(self) -> bool:
        """Whether a forward has begun the step, although it may be a validation's, and that still counts."""
        is_guess = self.current is not None and self.current.guess is not None and not self.has_gradients
        return is_guess and not self.evaluations and not self.loops.trained_the_last_step

    def follow(self, unit: Unit) -> None:
        """Takes this rank's place among the ranks from the unit."""
        self.run.engine = unit.engine
        self.run.rank, self.run.ranks = unit.engine.rank, unit.engine.ranks

    def note_wrapping(self, unit: Unit) -> None:
        """Collective. Between steps, this is set-up again, as for a second phase of training."""
        self.forget_batch()
        if not self.has_gradients:
            self.follow(unit)
            self.generators.is_setting_up = True
        self.settle_seed()

    def before_backward(self, is_apart_from_the_sum: Callable[[], bool]) -> None:
        self.evaluations.clear()
        if self.loops.running is not None:
            self.loops.running.compare_gradients()
        elif self.run.ranks > 1 and not self.is_marked:
            self.loops.note_unmarked_backward(is_apart_from_the_sum, is_first_step=self.steps_seen == 0)
        if (current := self.current) is None:
            return
        if current.guess is not None and current.guess.has_drawn_ahead():
            self.findings.add(unmarked.drawing("between a forward and its backward, perhaps for a later batch"))
        if current.backwards and current.guess is not None and not is_apart_from_the_sum():
            self.generators.file_draws("between two backwards of one micro-batch")

    def count_penalties(self, has_one: bool) -> int:
        """Gives the step's so far, with this backward's."""
        self.step.penalties += has_one
        return self.step.penalties

    def after_backward(self, keeps_graph: bool) -> None:
        if self.loops.running is not None:
            self.loops.running.note_backward()
        if (current := self.current) is None or current.opener is None:
            return
        if not current.backwards:
            self.step.evidence.note_micro_batch(current.is_filler, current.guess, current.sources)
            self.findings.add(*(finding for source in current.sources for finding in source.findings))
        current.backwards += 1
        self.step.forwards_without_graph, self.step.is_checked = 0, False
        self.buffers.set_aside(has_run=True)  # Activation checkpointing runs a batch norm again.
        # Nothing tells for sure that it is over. If this guess is wrong and matters, a later check says so.
        if current.guess is not None and current.guess.forwards[-1].is_reached and not keeps_graph:
            self.generators.give_back()
            # A loop may have read all of the step's batches at once.
            if source := next((each for each in self.intake.waiting if each.is_dealt and not each.new), None):
                self._lend_for_data(source)

    # What loaders, trainers and optimizers report.

    def note_batch(self, source: Pass, batch: object) -> None:
        """A loader has given out a batch. If it is dealt, what is drawn next belongs to its micro-batch."""
        if self.run.step and not self.has_trained:
            source.since_resume += map(weakref.ref, tensors_in(batch)[:1])
        self.intake.note_batch(source)
        if is_beside_training():
            return
        if self.loops.running is not None:
            self.loops.running.has_loaded = True
        current, generators = self.current, self.generators
        if not source.is_dealt or self.run.engine is None or self.is_marked:
            return
        if not generators.are_lent:
            self._lend_for_data(source)
        elif generators.are_seeded_for_data:
            if source is self._lender and not source.was_drawn_for and generators.has_drawn_since_lending():
                source.was_drawn_for = True
                # Nothing was drawn for the batches before, so they were skipped. One rank's bits would change too.
                if source.given > 2 and self.run.step and not self.has_trained:
                    self.findings.require_allowed(unmarked.DRAWS_AFTER_SKIPPING)
        elif current is not None and current.guess is not None and source in current.sources:
            current.guess.states_after_use = seeds.States()

    def note_start_of(self, source: Pass) -> None:
        """Set-up ends where a pass for training begins, unless that turns out to be only a look at the data."""
        if source.is_dealt and self.run.engine is not None and self.generators.is_setting_up:
            self.generators.file_draws("set-up")
            self.generators.is_setting_up, source.has_ended_set_up = False, True

    def note_end_of(self, source: Pass, is_whole: bool) -> None:
        if source is self._lender and not source.has_ended:
            self.forget_batch()
        self.generators.is_setting_up |= source.has_ended_set_up and not source.has_trained and not is_whole
        self.intake.note_end(source, is_whole)

    def forget_batch(self) -> None:
        if self.generators.are_seeded_for_data and not is_beside_training():
            self.generators.give_back()
            if self.current is None and not self.has_gradients:
                self.buffers.close()

    def sampling(self) -> AbstractContextManager[None]:
        """For a loader's own draws, such as its shuffle. They count as the script's if it may train on that."""
        return nullcontext() if torch.is_grad_enabled() or is_beside_training() else self.generators.overlooking_draws()

    @contextmanager
    def seeding(self) -> Iterator[Callable[[str, int], None]]:
        """For a seed of the script's. Call what it gives with the library and the seed."""

        def note(library: str, seed: int) -> None:
            if self.current is None and self.step.waves == 0:  # Within a step, the seed is only the generator's.
                self.run.own_seeds[library] = self.run.new_seeds[library] = seed

        self.forget_batch()
        with self.generators.seeding():
            yield note

    def settle_seed(self) -> int:
        """Collective. Returns the run's seed, for what must use a new one before the next forward."""
        if not self.has_gradients:
            self.run.agree()
            self.run.settled_seed = self.run.seed
        return self.run.seed

    def resume(self, seed: int, step: int, given: dict[str, int] | None) -> None:
        self.end_micro_batch()
        self.run.resume(seed, step, given)
        self._start_step()

    def object_to(self, cause: str, fix: str, is_error: bool = True) -> None:
        self.findings.add(Finding(cause, fix, is_error))

    def branches_for(self, model: nn.Module, ranks: int) -> dealer.Branches:
        """What a step of that model may be dealt by, if its data is divided among so many ranks."""
        root = next((unit.model.root for unit in named_units(model)), None)
        if root is None or root.engine.ranks != ranks or self.has_pipelined:
            return dealer.IN_TURN
        return dealer.branches_for(_real_units(), root.engine)

    @contextmanager
    def dealt(self, model: nn.Module, turn: Turn, reads_gradients: bool = False) -> Iterator[None]:
        """Collective. For a trainer's micro-batch."""
        if (root := next((unit.model.root for unit in named_units(model)), None)) is None:
            with self.marked(is_filler=turn.is_filler):
                yield
            return
        # Under context parallelism, each part of a micro-batch is a term.
        count = turn.count * max(1, root.engine.ranks // turn.ranks)
        turns = dealer.Dealer(_real_units(), root.engine, count, turn.by)
        k = turns.steps[root.engine].micro_batch(turn.number)
        with self.marked(None, k, turn.is_filler), turns.running(turn.number, turn.is_filler):
            current = self.current
            assert current is not None
            current.shows_gradients = turn.by.deal(turn.count, turn.ranks).is_round_robin
            yield
            self.findings.add(*[_READS_GRADIENTS] * (reads_gradients and current.backwards > 1))

    @contextmanager
    def looping(self, root: Unit, count: int) -> Iterator[tuple[Callable[[int], int], int, LoopChecks | None]]:
        """Collective. For a loop over `micro_batches`. It gives the seed of each k, where k begins, and any checks."""
        if self.is_marked:
            raise RuntimeError(
                "isoshard: micro_batches was called inside a micro-batch of a trainer, a sampler or another such loop. "
                "Use range there."
            )
        self.follow(root)
        self.agree()
        if self.loops.micro_batches and not self.steps_seen:  # The script may have no optimizer, and so no steps.
            self.check_step([], is_update=False)
        for source in self.intake.take_all() if torch.is_grad_enabled() else ():
            self.step.evidence.note_pass(source)
            if source.is_divided:
                self.findings.add(_READ_FOR_ONE_RANK)
        step, wave, first = self.run.step, self.next_wave, self.loops.micro_batches
        with self.loops.run(root, count, lambda: self.run.step == step and self.next_wave > wave) as (purpose, numbers):
            yield lambda k: self.run.seed_for(purpose, k, *numbers), first, self.loops.running
        if not self.has_gradients:
            self.buffers.add_up(max(first + count, self.run.ranks))

    @contextmanager
    def marked(
        self, seed: Callable[[int], int] | None = None, k: int | None = None, is_filler: bool = False
    ) -> Iterator[None]:
        """Collective. All that runs in it is one micro-batch. `seed` gives its seed from the run's.

        A trainer gives no seed, since its micro-batches come from loaders. With no k, the ranks take them in turn.
        """
        if self.is_marked:
            yield
            return
        current = self.begin(None)
        current.k, current.is_filler = current.k if k is None else k, current.is_filler or is_filler
        if is_filler and k is None:
            dealer.Dealer(_real_units()).begin(self.wave, is_filler=True)
        current.is_a_trainers = seed is None
        current.sources = self.intake.take() if seed is None else []
        self.generators.lend(self.run.seed_for("micro-batch", current.k) if seed is None else seed(self.run.seed))
        try:
            yield
        finally:
            self.end_micro_batch()
            self.generators.give_back()

    @contextmanager
    def pipelined(self, chunks: int) -> Iterator[Callable[[int], None]]:
        """Collective. For a schedule's step. Call what it gives with the number of backwards for each stage."""
        batches = sum(source.waiting for source in self.intake.waiting)

        def count_waves(count: int) -> None:
            assert self.current is not None
            self.step.evidence.micro_batches += count - (self.current.backwards > 0)
            self.step.waves, self.current.backwards = self.step.waves + count, 0
            if count and 0 < batches < chunks:
                cause = "a pipeline splits a loader's batch into several micro-batches, which then depend on the ranks"
                self.object_to(cause, "Take one batch for each, and join them with torch.cat.")

        with self.marked():
            assert self.current is not None
            self.current.overlaps = self.has_pipelined = True
            self.intake.take_all()
            yield count_waves

    def seed_wave(self, wave: int, purpose: str, stage: int) -> None:
        self.generators.lend(self.run.seed_for(purpose, self.k_of(wave), stage))

    def check_step(self, rates: list[object], is_update: bool = True) -> None:
        """Collective. Brings all ranks' findings together. Before an update, it also finishes the batch norms."""
        step = self.step
        if step.is_checked or not self.has_gradients:
            return
        draws, (found, facts) = self.generators.draws(), self.buffers.report() if is_update else ([], {})
        self.findings.add(*found, *step.evidence.findings(draws, self.intake))
        if self.generators.are_seeded_for_data and self.generators.has_drawn_since_lending():
            self.findings.add(unmarked.DRAWS_AHEAD)
        elif self.generators.are_seeded_for_data and step.began_with_a_draw:
            # The next step's batch has been read, so there the same draw comes between the steps.
            self.findings.add(unmarked.DRAWS_BETWEEN_STEPS)
        report = step.evidence.report(draws, {"rates": rates, **facts}, self.buffers.last_k)
        step.count, count_of_k = agreement.meet(self.run, self.findings, report)
        self.findings.require_none(self.run.ranks)
        if is_update:
            self._require_size(step.count)
            if not self.run.is_in_a_trainer:
                step_size.keep_for_own_loop(step.count, self.run.ranks)
            self.buffers.add_up(count_of_k)
            step.is_checked = True

    def end_step(self, optimizer: Optimizer) -> None:
        is_marked, count = self.is_marked, self.step.count
        self.end_micro_batch()
        self.run.step += 1
        self.steps_seen += 1
        self.run.settled_seed = self.run.seed
        self.generators.is_setting_up = False
        self._start_step()
        if is_marked:
            self.current = MicroBatch(self.k_of(0))
            self.generators.lend(self.seed_for("after the step"))
        for listener in self.after_step:
            listener(optimizer, count)

    def _require_size(self, count: int) -> None:
        """A later step may be short, as the last of an epoch is."""
        wanted = self.run.micro_batches
        if (
            wanted is not None
            and not self.run.is_in_a_trainer
            and (count > wanted or (count < wanted and not self.run.step))
        ):
            raise RuntimeError(
                f"isoshard: the script's step has {count} micro-batches over all ranks, and --micro-batches is "
                f"{wanted}. Loop over isoshard.micro_batches(model, {wanted}), with that count on any number of ranks. "
                f"Or, in a loop without it, set the accumulation to {wanted} over the number of ranks."
            )

    def _start_step(self) -> None:
        """The script's own draws go on from the step's number, so that a resumed run repeats them."""
        self.current, self.step = None, _Step()
        self.evaluations.clear()
        self.pass_seeds.start_step()
        self.loops.start_step()
        self.intake.end_step()
        self.buffers.close()
        self.generators.start_step(seeds.derive("script", self.run.own_seed, self.run.step))

    def _lend_for_data(self, source: Pass) -> None:
        k = dealer.in_turn(*source.place or (self.run.rank, self.run.ranks), self.next_wave)
        self.generators.lend(self.run.seed_for("data", k, is_settled=True), is_for_data=True)
        self.file_draws_before_micro_batch()
        self._lender = source

    def begin(self, guess: Guess | None) -> MicroBatch:
        if guess is not None or not self.has_gradients:
            self.file_draws_before_micro_batch()
        if (stray := self.current) is not None and not stray.backwards:
            # Draws since its forward came from this rank's micro-batch.
            has_drawn = self.generators.are_lent and stray.guess is not None and stray.guess.has_drawn_ahead()
            self.findings.add(*[unmarked.STRAY_FORWARD] * (has_drawn or self.buffers.has_norms))
        self.end_micro_batch()
        self.agree()
        self.current = MicroBatch(self.k_of(self.wave), guess, is_filler=self.wave == self.step.filler_wave)
        if self.current.is_filler:
            dealer.Dealer([*live_units.values()]).begin(self.wave, is_filler=True)
        return self.current

    def end_micro_batch(self) -> None:
        ended, self.current = self.current, None
        if ended is not None and (ended.is_filler or ended.backwards):
            dealer.Dealer([*live_units.values()]).end()
        self.step.waves += ended is not None and ended.backwards > 0

    def agree(self) -> None:
        if not self.step.has_agreed:
            self.run.agree()
            self.step.has_agreed = True

    def file_draws_before_micro_batch(self) -> None:
        first = "set-up" if self.generators.is_setting_up else "before"
        self.generators.file_draws("between two micro-batches" if self.has_gradients else first)

    def k_of(self, wave: int) -> int:
        return dealer.in_turn(self.run.rank, self.run.ranks, wave)

    def seed_for(self, purpose: str, *numbers: int) -> int:
        return self.run.seed_for(purpose, self.k_of(self.wave), *numbers)


def _real_units() -> list[Unit]:
    return [unit for unit in [*live_units.values()] if not unit.is_fake]


_clock: Clock | None = None


def running_clock() -> Clock | None:
    """`None` outside reproducible mode."""
    return _clock


def start_clock(run: Run, allow: Iterable[str]) -> Clock:
    global _clock
    _clock = dealer.switch = Clock(run, allow)
    return _clock
