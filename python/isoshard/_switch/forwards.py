"""Hears of each forward, and tells from it where a micro-batch that nothing has marked begins."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._torch.internals import in_backward, in_custom_forward, never_compiled
from .._torch.patching import around
from .._torch.pytrees import tensors_in
from .._training import seeds
from .._wrap.runtime import listeners
from .._wrap.runtime.unit import Unit, unit_of
from .._wrap.shards import filling
from . import unmarked
from .buffers import has_training_norms
from .clock import Clock, Evaluation, MicroBatch
from .findings import Finding
from .unmarked import Forward, Guess

_OWN_STATISTICS = Finding(
    "batch norm runs in training mode outside a micro-batch, as in update_bn or a validation",
    "Call model.eval() for a validation. To compute new statistics, give every rank all the batches.",
    allow="buffers",
)

_AFTER_A_SHORT_WAVE = Finding(
    "a step goes on after the end of an epoch whose batches the ranks do not divide",
    "Step the optimizer at the end of each epoch, or use a number of samples that makes whole steps.",
)


class _Calls(threading.local):
    depth = 0


class Forwards:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._calls = clock, _Calls()
        self._run_without_graph = weakref.WeakSet[Unit]()  # Between a batch and its forward, in the first step.

    @never_compiled
    def before_forward(self, unit: Unit, module: nn.Module) -> Any:
        """Returns what `after_forward` needs."""
        clock = self._clock
        self._calls.depth += 1
        if self._calls.depth > 1 or unit.is_fake:
            return None
        if in_backward():
            return self._repeat_reseeding(unit)
        for root, evaluation in [*clock.evaluations.items()]:
            if root.modules[0].training:  # Lightning puts a model back in training mode without calling `train`.
                self.note_mode(root, is_training=True)
            evaluation.has_run = True
        if not torch.is_grad_enabled() and not in_custom_forward():
            if module.training:
                return self._begin_forward_without_graph(unit)
            if clock.intake.waiting and any(parameter.requires_grad for parameter in module.parameters()):
                clock.intake.note_evaluation()
            return None
        current = clock.current
        if current is None or self._is_over(current, unit):
            current = self._begin_unmarked(unit)
        elif not clock.generators.are_lent or clock.generators.are_seeded_for_data:
            clock.generators.file_draws("between two backwards of one micro-batch")
            self._reseed_in_forward(unit)
        clock.agree()
        if current.opener is None:
            current.opener = unit
            filling.follow_views(False)
        clock.buffers.before_forward(unit.model.root, None if current.is_filler else current.k, current.overlaps)
        if current.guess is None:
            return None
        if unit is not current.opener:
            return current.guess, None
        if current.guess.forwards and not current.backwards:
            current.guess.places.append(unmarked.place_in_script())
            current.sources = current.sources or clock.intake.take()
        if current.guess.forwards:
            current.guess.forwards[-1].has_effect = (
                clock.buffers.has_norms or clock.generators.has_drawn_since_lending()
            )
        current.guess.forwards.append(forward := Forward())
        return current.guess, forward

    @never_compiled
    def after_forward(self, token: Any, output: Any) -> None:
        """Also after one that failed."""
        self._calls.depth = max(0, self._calls.depth - 1)
        if isinstance(token, seeds.States):
            token.restore()
        elif token is not None:
            guess, forward = token
            # Where loops over micro_batches train, this was a validation, and the next draws are the script's own.
            if is_stray := self._clock.loops.trained_the_last_step:
                self._clock.generators.give_back()
            guess.states_after_use = None if guess.is_from_loader and not is_stray else seeds.States()
            if forward is not None:
                forward.watch(output)

    def note_inputs(self, arguments: Any) -> None:
        clock = self._clock
        guess = None if clock.current is None or clock.steps_seen or clock.run.ranks == 1 else clock.current.guess
        if guess is not None and not guess.is_from_loader and torch.is_grad_enabled() and not in_backward():
            # A second model's inputs may be the first's outputs, which dropout sets apart.
            data = [each for each in tensors_in(arguments) if each.grad_fn is None or not guess.inputs]
            guess.inputs += unmarked.fingerprints_of(data)

    def note_mode(self, root: Unit, is_training: bool) -> None:
        """What runs between a model's `eval` and its `train`, with no backward, is an evaluation."""
        clock = self._clock
        if not is_training:
            clock.evaluations[root] = Evaluation(clock.generators.begin_evaluation(), clock.current)
            return
        evaluation = clock.evaluations.pop(root, None)
        if evaluation is None or not evaluation.has_run:
            return
        clock.intake.note_evaluation()
        current = clock.current
        if current is not evaluation.micro_batch and current is not None and current.guess and not current.backwards:
            # The evaluation had a graph, and was taken for a micro-batch.
            clock.generators.give_back()
            clock.end_micro_batch()
            clock.step.has_agreed = clock.has_gradients
            clock.step.short_wave = clock.step.filler_wave = None
            if not clock.has_gradients:
                clock.buffers.close()
        clock.generators.end_evaluation(evaluation.bookmark)
        if clock.generators.are_lent:
            clock.file_draws_before_micro_batch()

    def _is_over(self, current: MicroBatch, unit: Unit) -> bool:
        """Whether this forward begins the next micro-batch. It may only if it comes after a backward."""
        if current.guess is None or not current.backwards or unit is not current.opener:
            return False
        is_over, is_sure = current.guess.is_over(unit, self._clock.intake, had_batch=bool(current.sources))
        if not is_sure:
            self._clock.findings.add(unmarked.SECOND_FORWARD)
        return is_over

    def _begin_unmarked(self, unit: Unit) -> MicroBatch:
        clock = self._clock
        clock.follow(unit)
        sources = clock.intake.take()
        was_seeded = clock.generators.are_seeded_for_data
        is_first = not clock.has_trained or any(source.taken == 1 for source in sources)
        if was_seeded and is_first and not any(source.was_drawn_for for source in sources):
            clock.step.began_with_a_draw = clock.generators.has_drawn_since_lending()
        is_from_loader = was_seeded or any(source.is_dealt and not source.has_ended for source in sources)
        if clock.step.short_wave is not None and clock.step.short_wave < clock.next_wave:
            clock.findings.add(_AFTER_A_SHORT_WAVE)
        if fillers := [each.short_waves[each.last_taken] for each in sources if each.last_taken in each.short_waves]:
            clock.step.short_wave = clock.next_wave
            clock.step.filler_wave = clock.next_wave if any(fillers) else None
        is_synchronising = unit.core.behaviour().sync_gradients
        current = clock.begin(Guess([unmarked.place_in_script()], is_synchronising, is_from_loader, was_seeded))
        current.sources = sources
        self._reseed_in_forward(unit)
        return current

    def _reseed_in_forward(self, unit: Unit) -> None:
        clock = self._clock
        assert clock.current is not None
        guess = clock.current.guess if clock.loops.trained_the_last_step else None  # Then each forward is seeded.
        seed = clock.seed_for("forward", clock.current.backwards, *([] if guess is None else [len(guess.reseedings)]))
        if clock.current.guess is not None:
            clock.current.guess.reseedings.append((unit, seeds.TorchStates(), seed))
        clock.generators.lend(seed)

    def _repeat_reseeding(self, unit: Unit) -> None:
        guess = None if self._clock.current is None else self._clock.current.guess
        for reseeded, before, seed in reversed(guess.reseedings if guess else []):
            if reseeded is unit and not before.has_moved():
                return seeds.seed_torch(seed)

    def _begin_forward_without_graph(self, unit: Unit) -> seeds.States | None:
        """A teacher's, for one, which may come before the forward that begins the micro-batch."""
        clock = self._clock
        current, k = clock.current, clock.k_of(clock.next_wave)
        if clock.generators.are_seeded_for_data:
            clock.buffers.before_forward(unit.model.root, k, overlaps=False)
            if not clock.steps_seen:
                self._run_without_graph.add(unit)
            elif unit not in self._run_without_graph and has_training_norms(unit.model.root):
                clock.findings.add(_OWN_STATISTICS)  # It is no part of every micro-batch.
        elif current is not None:
            clock.buffers.before_forward(unit.model.root, None if current.is_filler else current.k, current.overlaps)
        elif any(source.is_divided for source in clock.intake.waiting) and has_training_norms(unit.model.root):
            # No update may follow, before which the buffers would be compared.
            clock.findings.add(_OWN_STATISTICS)
            clock.findings.require_none(clock.run.ranks)
        if clock.generators.are_lent:
            return None
        states = seeds.States()
        clock.step.forwards_without_graph += 1
        seeds.seed_all(clock.run.seed_for("no graph", k, clock.step.forwards_without_graph, is_settled=True))
        return states


@dataclass
class _Inputs:
    forwards: Forwards

    def before_forward(self, root: Unit, arguments: Any) -> None:
        self.forwards.note_inputs(arguments)

    def after_forward(self, output: Any) -> None: ...

    def before_gradients_change(self) -> None: ...


def watch(clock: Clock) -> None:
    listeners.of_units.append(forwards := Forwards(clock))
    listeners.of_models.append(_Inputs(forwards))

    @around(nn.Module, "train")
    def _(train: Callable[..., nn.Module], module: nn.Module, mode: bool = True) -> nn.Module:
        unit = None if mode == module.training or torch.compiler.is_compiling() else unit_of(module)
        if unit is not None and unit.model.root is unit and any(p.requires_grad for p in module.parameters()):
            forwards.note_mode(unit, mode)
        return train(module, mode)
