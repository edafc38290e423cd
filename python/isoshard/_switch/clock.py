"""Tells where micro-batches and steps begin and end, and seeds the generators by that.

    the script's generators --a loader's batch--> "data" --the first forward--> "forward" --its backward--> the script's

Within a micro-batch, every draw follows from the run's seed, the step and k.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.internals import in_backward, in_custom_forward
from .._torch.pytrees import tensors_in
from .._training import dealer, seeds
from .._training.fetching import is_beside_training
from .._wrap.runtime import listeners
from .._wrap.runtime.model import live_units
from .._wrap.runtime.unit import Unit
from .._wrap.shards import filling
from .generators import MARK_THEM, Generators
from .loop_checks import LoopChecks
from .observations import Findings, Observations
from .run import Run


@dataclass
class _MicroBatch:
    opener: Unit | None = None  # Whose forward came first. When it next runs after a backward, this one is over.
    backwards: int = 0
    is_marked: bool = False
    is_filler: bool = False
    is_graph_reached: bool = False
    random_forwards: int = 0
    # For activation checkpointing, which puts back the generators as they were before a forward reseeded them.
    reseedings: list[tuple[Unit, seeds.TorchStates, int]] = field(default_factory=list)


class _Calls(threading.local):
    depth = 0


class Clock:
    def __init__(self, run: Run) -> None:
        self.restart(run)

    def restart(self, run: Run) -> None:
        self.run = run
        self.steps_seen = 0  # By this process. The checks that cost time are made in the first.
        self._waves = 0  # This rank's micro-batches that have ended in this step.
        self._current: _MicroBatch | None = None
        self._has_agreed = False
        self._filler_wave: int | None = None
        self._calls = _Calls()
        self._generators = Generators()
        self._forwards_without_graph = 0
        self.observations = Observations()
        self._batches = 0  # That loaders have given out for training since a pipeline last ran.
        # Loops over `micro_batches`: the checks of the running one, and how many this step has had, by purpose.
        self.loop: LoopChecks | None = None
        self._loops: Counter[str] = Counter()
        self._has_checked_inputs = self._has_looped = self._has_unmarked_backward = False

    @property
    def wave(self) -> int:
        return self._waves

    @property
    def next_wave(self) -> int:
        return self._waves + (self._current is not None and self._current.backwards > 0)

    @property
    def has_gradients(self) -> bool:
        """Whether this step has had a backward."""
        return self.next_wave > 0

    @property
    def has_trained(self) -> bool:
        return self.has_gradients or self.steps_seen > 0

    @property
    def is_in_filler(self) -> bool:
        return self._current is not None and self._current.is_filler

    def follow(self, unit: Unit) -> None:
        """Takes this rank's place among the ranks from the unit."""
        self.run.engine = unit.engine
        self.run.rank, self.run.ranks = unit.engine.rank, unit.engine.ranks

    # What the units report.

    @torch.compiler.disable
    def before_forward(self, unit: Unit, module: nn.Module) -> Any:
        """Returns what `after_forward` needs."""
        self._calls.depth += 1
        if self._calls.depth > 1 or unit.is_fake:
            return None
        if in_backward():
            return self._repeat_reseeding(unit)
        if not torch.is_grad_enabled() and not in_custom_forward():
            if module.training:
                return self._seed_forward_without_graph()
            if self.observations.of_loaders and any(parameter.requires_grad for parameter in module.parameters()):
                self.observations.of_loaders = {}  # They were for an evaluation.
            return None
        current = self._current
        if current is None or (current.backwards and unit is current.opener and not current.is_marked):
            self.follow(unit)
            current = self._begin()
            self._reseed_in_forward(unit)
        elif not self._generators.are_lent or self._generators.are_seeded_for_data:
            self._require_no_draws("between two backwards of one micro-batch")
            self._reseed_in_forward(unit)
        if not self._has_agreed:
            self._agree()
        if current.opener is None:
            current.opener = unit
            self._note_first_forward(unit)
        if unit is not current.opener or current.is_marked:
            return None
        return current, seeds.TorchStates() if self.steps_seen == 0 else None

    @torch.compiler.disable
    def after_forward(self, token: Any, output: Any) -> None:
        """Also after one that failed."""
        self._calls.depth = max(0, self._calls.depth - 1)
        if isinstance(token, seeds.States):
            token.restore()
        elif token is not None:
            current, states = token
            current.random_forwards += states is not None and states.drawn_from() is not None

            def note_reached(_: Tensor) -> None:
                current.is_graph_reached = True

            outputs = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
            current.is_graph_reached = not outputs
            for tensor in outputs:
                tensor.register_hook(note_reached)

    def before_backward(self, is_apart_from_the_sum: Callable[[], bool]) -> None:
        if self.loop is not None:
            self.loop.compare_gradients()
        elif self.run.ranks > 1 and not (self._current is not None and self._current.is_marked):
            # Looking at the graph takes time, so a script that has no such loops is spared it after its first step.
            if self._has_looped or self._has_checked_inputs or self.steps_seen == 0:
                self._has_unmarked_backward |= not is_apart_from_the_sum()
            self._require_backwards_in_loops()
        if self._current is None or not self._current.backwards:
            return
        if not self._current.is_marked:
            self._require_no_draws("between two backwards of one micro-batch")
        if self._current.opener and self._current.opener.core.is_dealt_by_branches:
            raise RuntimeError(
                "isoshard: a micro-batch has several backwards, and the sampler deals whole branches of the reduction "
                "tree. Leave fan_in out of the sampler. The model's tree still holds."
            )

    def after_backward(self, keeps_graph: bool) -> None:
        if self.loop is not None:
            self.loop.note_backward()
        if (current := self._current) is None or current.opener is None:
            return
        current.backwards += 1
        self._forwards_without_graph = 0
        if current.is_marked:
            return
        # Nothing tells for sure that it is over. If this guess is wrong and matters, a later check says so.
        if current.is_graph_reached and not keeps_graph:
            self._generators.give_back()
        self._generators.snapshot = seeds.States() if self.steps_seen == 0 else None

    # What loaders, trainers and optimizers report.

    def note_batch(self, findings: Findings) -> None:
        """A loader has given out a batch, so what is drawn next belongs to the micro-batch that it begins."""
        if torch.is_grad_enabled():
            self.observations.of_loaders |= findings
            self._batches += 1
        if is_beside_training():
            return
        if self.loop is not None:
            self.loop.has_loaded = True
        if not self._generators.are_lent and self.run.engine is not None and torch.is_grad_enabled():
            self._require_no_draws("between two micro-batches")
            seed = self.run.seed_for("data", self._k_of(self.next_wave), is_settled=True)
            self._generators.lend(seed, is_for_data=True)

    def forget_batch(self) -> None:
        if self._generators.are_seeded_for_data and not is_beside_training():
            self._generators.give_back()

    def sampling(self) -> AbstractContextManager[None]:
        """For a loader's own draws, such as its shuffle."""
        self.forget_batch()
        return self._generators.allowing_draws()

    def note_manual_seed(self, seed: int) -> None:
        """Call it before the generators are seeded. Within a step, the seed is only the generators'."""
        self.forget_batch()
        self._generators.snapshot = None
        if self._current is None and self._waves == 0 and not seeds.will_be_restored():
            self.run.offered_seed = self.run.own_seed = seed

    def settle_seed(self) -> int:
        """Collective. Returns the run's seed, for what must use a new one before the next forward."""
        if not self.has_gradients:
            self.run.agree()
            self.run.settled_seed = self.run.seed
        return self.run.seed

    def resume(self, seed: int, step: int) -> None:
        self._end_micro_batch()
        self.run.resume(seed, step)
        self._start_step()

    def object_to(self, cause: str, fix: str, is_error: bool = True) -> None:
        self.observations.findings[cause, fix] = is_error

    def expect_filler(self, wave: int) -> None:
        self._filler_wave = wave

    @contextmanager
    def looping(self, root: Unit, count: int) -> Iterator[tuple[Callable[[int], int], LoopChecks | None]]:
        """Collective. For a loop over `micro_batches`. It gives the seed of each k, and checks if there are ranks."""
        if self._current is not None and self._current.is_marked:
            raise RuntimeError(
                "isoshard: micro_batches was called inside a micro-batch of a trainer, a sampler or another such loop. "
                "Use range there."
            )
        self.follow(root)
        if not self._has_agreed:
            self._agree()
        purpose = "micro-batch" if torch.is_grad_enabled() else "evaluation"
        earlier, step, wave = self._loops[purpose], self.run.step, self.next_wave
        if self.run.ranks > 1:
            self.loop = LoopChecks(root, count, checks_inputs=count > 1 and not self._has_checked_inputs)
            self._has_looped |= torch.is_grad_enabled()
            self._require_backwards_in_loops()
        try:
            yield lambda k: self.run.seed_for(purpose, k, *([earlier] if earlier else [])), self.loop
        finally:
            self.loop = None
        # A loop that only evaluates must not move the seeds of training, since a resumed run may not repeat it.
        has_trained = self.run.step == step and self.next_wave > wave
        self._loops[purpose] += has_trained or purpose == "evaluation"
        self._has_checked_inputs |= has_trained and count > 1

    def _require_backwards_in_loops(self) -> None:
        if self._has_looped and self._has_unmarked_backward:
            self._has_looped = self._has_unmarked_backward = False
            raise RuntimeError(
                "isoshard: this step has a loop over micro_batches, and a backward outside it, which each rank would "
                "run with what it happens to have. Call backward in the loop's body, and loop over micro_batches "
                "itself, not over a list of it. Give a loss that counts once a loop of its own, with a count of 1."
            )

    @contextmanager
    def marked(self, seed: Callable[[int], int] | None = None) -> Iterator[None]:
        """Collective. All that runs in it is one micro-batch. `seed` gives its seed from the run's."""
        if self._current is not None and self._current.is_marked:
            yield
            return
        self._generators.snapshot = None
        self._begin().is_marked = True
        self._generators.lend(self._seed_for("micro-batch") if seed is None else seed(self.run.seed))
        try:
            yield
        finally:
            self._end_micro_batch()
            self._generators.give_back()

    @contextmanager
    def pipelined(self, chunks: int) -> Iterator[Callable[[int], None]]:
        """Collective. For a schedule's step. Call what it gives with the number of backwards for each stage."""
        batches, self._batches = self._batches, 0

        def count_waves(count: int) -> None:
            assert self._current is not None
            self._current.backwards = 0
            self._waves += count
            if count and 0 < batches < chunks:
                cause = "a pipeline splits a loader's batch into several micro-batches, which then depend on the ranks"
                self.object_to(cause, "Take one batch for each, and join them with torch.cat.")

        with self.marked():
            yield count_waves

    def seed_wave(self, wave: int, purpose: str, stage: int) -> None:
        self._generators.lend(self.run.seed_for(purpose, self._k_of(wave), stage))

    def end_step(self) -> None:
        is_marked = self._current is not None and self._current.is_marked
        self._end_micro_batch()
        self.run.step += 1
        self.steps_seen += 1
        self.run.settled_seed = self.run.seed
        self._start_step()
        if is_marked:
            self._current = _MicroBatch(is_marked=True)
            self._generators.lend(self._seed_for("after the step"))

    def _start_step(self) -> None:
        """The script's own draws go on from the step's number, so that a resumed run repeats them."""
        self._current, self._waves, self._has_agreed, self._filler_wave = None, 0, False, None
        self._forwards_without_graph, self._loops = 0, Counter()
        self._has_looped = self._has_unmarked_backward = False
        self._generators.give_back()
        seeds.seed_torch(seeds.derive("script", self.run.own_seed, self.run.step))
        self._generators.snapshot = seeds.TorchStates() if self.steps_seen == 1 else None

    def _note_first_forward(self, unit: Unit) -> None:
        self.observations.note_training_forward()
        filling.follow_views(False)
        if not self.has_trained:
            self.observations.remember_buffers(unit.modules)

    def _begin(self) -> _MicroBatch:
        if self.next_wave:
            self._require_no_draws("between two micro-batches")
        self._end_micro_batch()
        if not self._has_agreed:
            self._agree()
        self._current = _MicroBatch(is_filler=self._waves == self._filler_wave)
        if self._current.is_filler:
            dealer.Dealer([*live_units.values()]).begin(self._waves, is_filler=True)
        return self._current

    def _end_micro_batch(self) -> None:
        ended, self._current = self._current, None
        if ended is not None and (ended.is_filler or ended.backwards):
            dealer.Dealer([*live_units.values()]).end()
        if ended is None or not ended.backwards:
            return
        self._waves += 1
        if self.steps_seen == 0:
            self.observations.note_micro_batch(ended.random_forwards)

    def _agree(self) -> None:
        has_drawn = self._generators.take_draws() and not self._generators.are_seeded_for_data
        own_seeds = self.run.agree(self.run.own_seed if has_drawn else None)
        self._has_agreed = True
        cause = "the script draws random numbers between a step and the next forward"
        if len(own_seeds) > 1 and None not in own_seeds:
            raise RuntimeError(f"isoshard: {cause}, from seeds that differ between ranks. {MARK_THEM}")
        if has_drawn:
            self.object_to(f"{cause}, alike on all ranks", f"If they are for one micro-batch: {MARK_THEM}", False)

    def _require_no_draws(self, when: str) -> None:
        if self.next_wave:
            self._generators.require_no_draws(when)

    def _k_of(self, wave: int) -> int:
        return dealer.in_turn(self.run.rank, self.run.ranks, wave)

    def _seed_for(self, purpose: str, *numbers: int) -> int:
        return self.run.seed_for(purpose, self._k_of(self._waves), *numbers)

    def _reseed_in_forward(self, unit: Unit) -> None:
        assert self._current is not None
        seed = self._seed_for("forward", self._current.backwards)
        self._current.reseedings.append((unit, seeds.TorchStates(), seed))
        self._generators.lend(seed)

    def _repeat_reseeding(self, unit: Unit) -> None:
        for reseeded, before, seed in reversed(self._current.reseedings if self._current else []):
            if reseeded is unit and before.drawn_from() is None:
                return seeds.seed_torch(seed)

    def _seed_forward_without_graph(self) -> seeds.States | None:
        """A teacher's dropout, for one, before the forward that begins the micro-batch."""
        if self._generators.are_lent:
            return None
        states, k = seeds.States(), self._k_of(self.next_wave)
        self._forwards_without_graph += 1
        seeds.seed_all(self.run.seed_for("no graph", k, self._forwards_without_graph, is_settled=True))
        return states


_clock: Clock | None = None


def running_clock() -> Clock | None:
    """`None` outside reproducible mode."""
    return _clock


def start_clock(run: Run) -> Clock:
    global _clock
    _clock = dealer.switch = Clock(run)
    listeners.of_units.append(_clock)
    return _clock
