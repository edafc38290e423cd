"""Tells where micro-batches and steps begin and end, and seeds the generators by that.

    the script's generators --a loader's batch--> "data" --the first forward--> "forward" --its backward--> the script's

Within a micro-batch, every draw follows from the run's seed, the step and k. Outside one the generators are the
script's own, since it may count on all ranks drawing alike there, as when it shuffles.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._torch.internals import in_backward, in_custom_forward, saved_buffers
from .._torch.pytrees import tensors_in
from .._training import seeds
from .._training.fetching import is_beside_training
from .._wrap.runtime import listeners
from .._wrap.runtime.fillers import set_filler
from .._wrap.runtime.model import live_units
from .._wrap.runtime.unit import Unit
from .._wrap.shards import filling
from .run import Run

_MARK_THEM = "Draw them in the dataset, the collator or the forward, or mark each micro-batch with step.run."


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
        self._scripts_states: seeds.States | None = None  # Set while ours stand in for them.
        self._is_seeded_for_data = False
        self._forwards_without_graph = 0
        self._last_seen: seeds.TorchStates | None = None  # Since when nothing should have drawn.
        self._random_forwards: int | None = None
        self._penalties = 0
        self._batches = 0  # That loaders have given out since a pipeline last ran.
        self._findings: dict[tuple[str, str], bool] = {}  # About the loaders that the next micro-batch may come from.
        self._buffers: dict[str, tuple[Tensor, Tensor]] = {}  # Each with its values before the first forward.

    @property
    def wave(self) -> int:
        return self._waves

    @property
    def next_wave(self) -> int:
        return self._waves + self._has_had_backward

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

    @property
    def _has_had_backward(self) -> bool:
        return self._current is not None and self._current.backwards > 0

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
            if self._findings and any(parameter.requires_grad for parameter in module.parameters()):
                self._findings = {}  # They were for an evaluation.
            return None
        current = self._current
        if current is None or (current.backwards and unit is current.opener and not current.is_marked):
            self.follow(unit)
            current = self._begin()
            self._reseed_in_forward(unit, "forward")
        elif self._scripts_states is None or self._is_seeded_for_data:
            self._require_no_draws("between two backwards of one micro-batch")
            self._reseed_in_forward(unit, current.backwards)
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

    def before_backward(self) -> None:
        if not self._has_had_backward or self._current is None:
            return
        if not self._current.is_marked:
            self._require_no_draws("between two backwards of one micro-batch")
        turn = self._current.opener and self._current.opener.core.behaviour().turn
        if turn and turn.branch > 1:
            raise RuntimeError(
                "isoshard: a micro-batch has several backwards, and the sampler deals whole branches of the reduction "
                "tree. Leave fan_in out of the sampler. The model's tree still holds."
            )

    def after_backward(self, keeps_graph: bool) -> None:
        if (current := self._current) is None or current.opener is None:
            return
        current.backwards += 1
        self._forwards_without_graph = 0
        if current.is_marked:
            return
        # Nothing tells for sure that it is over. If this guess is wrong and matters, a later check says so.
        if current.is_graph_reached and not keeps_graph:
            self._restore_scripts_generators()
        self._last_seen = seeds.States() if self.steps_seen == 0 else None

    # What loaders, trainers and optimizers report.

    def note_batch(self, findings: dict[tuple[str, str], bool]) -> None:
        """A loader has given out a batch, so what is drawn next belongs to the micro-batch that it begins."""
        if torch.is_grad_enabled():
            self._findings |= findings
            self._batches += 1
        if is_beside_training():
            return
        if self._scripts_states is None and self.run.engine is not None and torch.is_grad_enabled():
            self._require_no_draws("between two micro-batches")
            self._seed(seeds.mix(self.run.settled_seed, self.run.step, self._index_of(self.next_wave), "data"))
            self._is_seeded_for_data = True

    def forget_batch(self) -> None:
        if self._is_seeded_for_data and not is_beside_training():
            self._restore_scripts_generators()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """For a loader's own draws, such as its shuffle."""
        self.forget_batch()
        was_unchanged = self._last_seen is not None and self._last_seen.drawn_from() is None
        try:
            yield
        finally:
            if was_unchanged and self._last_seen is not None:
                self._last_seen = type(self._last_seen)()

    def note_manual_seed(self, seed: int) -> None:
        """Call it before the generators are seeded. Within a step, the seed is only the generators'."""
        self.forget_batch()
        self._last_seen = None
        if self._current is None and self._waves == 0 and not seeds.will_be_restored():
            self.run.offered_seed = self.run.own_seed = seed

    def settle_seed(self) -> None:
        """Collective. For what must use a new seed before the next forward."""
        if not self.has_gradients:
            self.run.agree()
            self.run.settled_seed = self.run.seed

    def resume(self, seed: int, step: int) -> None:
        self._end_micro_batch()
        self.run.resume(seed, step)
        self._start_step()

    def note_changed_buffers(self) -> None:
        """State that passes from one micro-batch to the next."""
        for name, (buffer, before) in self._buffers.items():
            if buffer.shape == before.shape and _C.fingerprint(buffer.contiguous()) != _C.fingerprint(before):
                cause = f"the buffer '{name}' changes with each rank's own micro-batches"
                self.run.observed[cause, "Freeze it while training, or update it after the step."] = True
                break
        self._buffers = {} if self.steps_seen else self._buffers

    def note_penalty(self, has_penalty: bool, has_forward: bool) -> None:
        """Of a backward. A penalty on a shard counts once for all ranks, so it has no place among the micro-batches."""
        self._penalties += has_penalty
        if has_penalty and (has_forward or self._penalties > 1):
            fix = "Give it one backward of its own after the step's last micro-batch, or compute it in the forward."
            self.run.observed["a micro-batch's loss has a penalty on a sharded parameter", fix] = True

    def expect_filler(self, wave: int) -> None:
        self._filler_wave = wave

    @contextmanager
    def marked(self, *salt: object) -> Iterator[None]:
        """Collective. All that runs in it is one micro-batch. `salt` takes the place of its step and k."""
        if self._current is not None and self._current.is_marked:
            yield
            return
        self._last_seen = None
        self._begin().is_marked = True
        self._seed(seeds.mix(self.run.seed, *salt) if salt else self._seed_for("marked"))
        try:
            yield
        finally:
            self._end_micro_batch()
            self._restore_scripts_generators()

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
                self.run.observed[cause, "Take one batch for each, and join them with torch.cat."] = True

        with self.marked():
            yield count_waves

    def seed_wave(self, wave: int, *salt: object) -> None:
        self._seed(seeds.mix(self.run.seed, self.run.step, self._index_of(wave), *salt))

    def end_step(self) -> None:
        is_marked = self._current is not None and self._current.is_marked
        self._end_micro_batch()
        self.run.step += 1
        self.steps_seen += 1
        self.run.settled_seed = self.run.seed
        self._start_step()
        if is_marked:
            self._current = _MicroBatch(is_marked=True)
            self._seed(self._seed_for("after the step"))

    def _start_step(self) -> None:
        """The script's own draws go on from the step's number, so that a resumed run repeats them."""
        self._current, self._waves, self._has_agreed, self._filler_wave = None, 0, False, None
        self._forwards_without_graph = 0
        self._restore_scripts_generators()
        seeds.seed_torch(seeds.mix(self.run.own_seed, self.run.step, "script"))
        self._last_seen = seeds.TorchStates() if self.steps_seen == 1 else None

    def _note_first_forward(self, unit: Unit) -> None:
        self.run.observed |= self._findings
        self._findings = {}
        filling.follow_views(False)
        if not self.has_trained:
            saved = (pair for module in unit.modules for pair in saved_buffers(module))
            self._buffers = {
                name: (b, b.clone(memory_format=torch.contiguous_format)) for name, b in saved if type(b) is Tensor
            }

    def _begin(self) -> _MicroBatch:
        if self.next_wave:
            self._require_no_draws("between two micro-batches")
        self._end_micro_batch()
        if not self._has_agreed:
            self._agree()
        self._current = _MicroBatch(is_filler=self._waves == self._filler_wave)
        if self._current.is_filler:
            set_filler([*live_units.values()], True)
        return self._current

    def _end_micro_batch(self) -> None:
        ended, self._current = self._current, None
        if ended is not None and ended.is_filler:
            set_filler([*live_units.values()], False)
        if ended is None or not ended.backwards:
            return
        self._waves += 1
        _C.Unit.begin_micro_batch([unit.core for unit in [*live_units.values()]])
        if self.steps_seen == 0 and self._random_forwards not in (None, ended.random_forwards):
            cause = "the micro-batches of a step have different numbers of forwards that draw random numbers"
            self.run.observed[cause, "Run a forward that is not for training under torch.no_grad()."] = True
        self._random_forwards = ended.random_forwards

    def _agree(self) -> None:
        has_drawn = self._last_seen is not None and not self._is_seeded_for_data and self._last_seen.drawn_from()
        own_seeds = self.run.agree(self.run.own_seed if has_drawn else None)
        self._has_agreed, self._last_seen = True, None
        cause = "the script draws random numbers between a step and the next forward"
        if len(own_seeds) > 1 and None not in own_seeds:
            raise RuntimeError(f"isoshard: {cause}, from seeds that differ between ranks. {_MARK_THEM}")
        if has_drawn:
            self.run.observed[f"{cause}, alike on all ranks", f"If they are for one micro-batch: {_MARK_THEM}"] = False

    def _require_no_draws(self, when: str) -> None:
        if not self.next_wave:
            return
        seen, self._last_seen = self._last_seen, None
        if seen is not None and (name := seen.drawn_from()):
            raise RuntimeError(
                f"isoshard: the script draws from {name}'s random number generator {when}, so the numbers would depend "
                f"on the rank count. {_MARK_THEM}"
            )

    def _index_of(self, wave: int) -> int:
        return wave * self.run.ranks + self.run.rank

    def _seed_for(self, purpose: object) -> int:
        return seeds.mix(self.run.seed, self.run.step, self._index_of(self._waves), purpose)

    def _seed(self, seed: int) -> None:
        self._scripts_states = self._scripts_states or seeds.States()
        self._is_seeded_for_data = False
        seeds.seed_all(seed)

    def _restore_scripts_generators(self) -> None:
        if self._scripts_states is not None:
            self._scripts_states.restore()
        self._scripts_states, self._is_seeded_for_data = None, False

    def _reseed_in_forward(self, unit: Unit, purpose: object) -> None:
        assert self._current is not None
        self._current.reseedings.append((unit, seeds.TorchStates(), self._seed_for(purpose)))
        self._seed(self._current.reseedings[-1][2])

    def _repeat_reseeding(self, unit: Unit) -> None:
        for reseeded, before, seed in reversed(self._current.reseedings if self._current else []):
            if reseeded is unit and before.drawn_from() is None:
                return seeds.seed_torch(seed)

    def _seed_forward_without_graph(self) -> seeds.States | None:
        """A teacher's dropout, for one, before the forward that begins the micro-batch."""
        if self._scripts_states is not None:
            return None
        states, index = seeds.States(), self._index_of(self.next_wave)
        self._forwards_without_graph += 1
        seeds.seed_all(seeds.mix(self.run.settled_seed, self.run.step, index, self._forwards_without_graph))
        return states


_clock: Clock | None = None


def running_clock() -> Clock | None:
    """`None` outside reproducible mode."""
    return _clock


def start_clock(run: Run) -> Clock:
    global _clock
    _clock = Clock(run)
    listeners.of_units.append(_clock)
    return _clock
