"""Finds a loop over `micro_batches` whose body depends on more than the step and k."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._torch.internals import local_of, version_of
from .._training import seeds
from .._wrap.runtime import listeners
from .._wrap.runtime.model import unit_holding
from .._wrap.runtime.unit import Unit
from .unmarked import fingerprints_of

_BY_INDEX = "Make each micro-batch at the top of the body from the step and k, or read the step's before the loop."
_AT_THE_END = "the end of a loop over micro_batches, in which no rank may break or continue past a backward"


class LoopChecks:
    """What one rank sees of one loop. With `checks_inputs`, it also looks at the model's inputs, and the host waits."""

    def __init__(self, root: Unit, count: int, checks_inputs: bool) -> None:
        self._engine, self.count, self._checks_inputs = root.engine, count, checks_inputs
        self._backwards: list[int] = []  # How many each micro-batch has had.
        self.has_loaded = self._has_changed_gradients = False
        # Clearing and clipping reach every parameter, so the first and the last will show them.
        trained = [entry.stored for unit in root.model.units for entry in unit.entries if entry.stored.requires_grad]
        self._watched = trained[:1] + trained[-1:]
        self._units = [unit for parameter in self._watched if (unit := unit_holding(parameter))]
        self._gradients = self._look_at_gradients()
        self._generators = hash(tuple(seeds.States().digests.values())) if checks_inputs else 0
        self._inputs: list[list[int]] = []  # Fingerprints of each micro-batch's first forward.
        self._has_run_forward = self._draws_inputs = False
        self._at_start: seeds.States | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For one micro-batch."""
        self._backwards.append(0)
        self._inputs.append([])
        if len(self._backwards) > 1:  # The end of a branch may have changed them since the last body.
            self._gradients = self._look_at_gradients()
        self._has_run_forward, self._at_start = False, seeds.States() if self._checks_inputs else None
        listeners.of_models.extend([self] * self._checks_inputs)
        try:
            yield
            self.compare_gradients()
        finally:
            if self._checks_inputs:
                listeners.of_models.remove(self)

    def compare_gradients(self) -> None:
        """Call it before a backward. Nothing else may have changed `.grad`."""
        before, self._gradients = self._gradients, self._look_at_gradients()
        pairs = zip(before, self._gradients, strict=True)
        self._has_changed_gradients |= any(old[0] is not new[0] or old[1] != new[1] for old, new in pairs)

    def note_backward(self) -> None:
        self._backwards[-1] += 1
        self._gradients = self._look_at_gradients()

    def before_forward(self, root: Unit, arguments: Any) -> None:
        if not self._has_run_forward:
            self._inputs[-1] = fingerprints_of(arguments)
            self._draws_inputs |= self._at_start is not None and self._at_start.has_moved()
        self._has_run_forward = True

    def after_forward(self, output: Any) -> None: ...

    def before_gradients_change(self) -> None: ...

    def require_alike(self) -> None:
        """Collective. Call it after the last micro-batch."""
        reports = self._share([self.count, self._backwards, self.has_loaded, self._has_changed_gradients])
        counts, backwards, have_loaded, have_changed_gradients = zip(*reports, strict=True)
        if len(set(counts)) > 1:
            raise RuntimeError(
                f"isoshard: ranks gave micro_batches the counts {sorted(set(counts))}. Give all the step's total."
            )
        if any(each != backwards[0] for each in backwards):
            raise RuntimeError(
                "isoshard: in micro_batches, some micro-batches had more backwards than others that ran at the same "
                "time. Run the same number for every k. To leave one out, multiply its loss by zero."
            )
        if any(have_loaded):
            raise RuntimeError(
                f"isoshard: the body of micro_batches reads a DataLoader, so its batch depends on the rank. {_BY_INDEX}"
            )
        if any(have_changed_gradients):
            raise RuntimeError(
                "isoshard: the body of micro_batches clears or clips the gradients, which other micro-batches are "
                "adding to at the same time. Do that before or after the loop."
            )

    def suspects_an_iterator(self) -> bool:
        """Collective. Every rank would then have had the same first inputs, unless random numbers hide that."""
        if not self._checks_inputs:
            return False
        real = self._inputs[: len(range(self._engine.rank, self.count, self._engine.ranks))]
        inputs, generators, draw = zip(*self._share([real, self._generators, self._draws_inputs]), strict=True)
        firsts = [own[0] for own in inputs if own]
        is_constant = any(len(own) > 1 for own in inputs) and all(each == firsts[0] for own in inputs for each in own)
        are_alike = all(each == firsts[0] for each in firsts)
        return bool(firsts[0]) and not is_constant and (are_alike or any(draw) or len(set(generators)) > 1)

    def require_repeated(self) -> None:
        """Collective. Call it after every rank has run k = 0 again."""
        inputs = self._share([self._inputs[0], self._inputs[-1]])
        if any(again != inputs[0][0] for _, again in inputs):
            raise RuntimeError(
                "isoshard: the body of micro_batches gave the model other inputs when it ran the same k again, as with "
                "an iterator, a batch that is fetched ahead, or data from each rank's own seed. So the data depends on "
                f"the ranks. {_BY_INDEX}"
            )

    def _share(self, message: object) -> list[Any]:
        """Each distinct one of the ranks' messages."""
        return list(map(json.loads, dict.fromkeys(self._engine.share(_AT_THE_END, json.dumps(message).encode()))))

    def _look_at_gradients(self) -> list[tuple[Tensor | None, int]]:
        gradients = (parameter.grad for parameter in self._watched)
        # A branch that is dealt to this rank or its host is in no `.grad`, and `zero_grad` drops it.
        branches = [(None, int(unit.core.has_open_branch())) for unit in self._units]
        return [*((g, 0 if g is None else writes_to(g)) for g in gradients), *branches]


def writes_to(gradient: Tensor) -> int:
    return version_of(gradient) + version_of(local_of(gradient))


class Loops:
    """A process's loops over `micro_batches`."""

    def __init__(self) -> None:
        self.running: LoopChecks | None = None  # One rank needs no checks.
        self.has_checked_inputs = self._have_trained = False
        self.start_step()

    def start_step(self) -> None:
        self.trained_the_last_step, self._have_trained = self._have_trained, False
        self.micro_batches = 0  # In the step's loops so far.
        self._earlier: Counter[str] = Counter()  # By purpose.
        self._has_looped = self._has_unmarked_backward = False

    @contextmanager
    def run(self, root: Unit, count: int, has_trained: Callable[[], bool]) -> Iterator[tuple[str, list[int]]]:
        """Gives the purpose of the loop's seeds, and the numbers that set them apart from those of earlier loops."""
        purpose = "micro-batch" if torch.is_grad_enabled() else "evaluation"
        self.micro_batches += count
        if root.engine.ranks > 1:
            self._has_looped |= torch.is_grad_enabled()
            self._require_backwards_in_loops()
            self.running = LoopChecks(root, count, checks_inputs=count > 1 and not self.has_checked_inputs)
        try:
            yield purpose, [self._earlier[purpose]] if self._earlier[purpose] else []
        finally:
            self.running = None
        # A loop that only evaluates must not move the seeds of training, since a resumed run may not repeat it.
        self._earlier[purpose] += has_trained() or purpose == "evaluation"
        self._have_trained |= has_trained()
        self.has_checked_inputs |= has_trained() and count > 1

    def note_unmarked_backward(self, is_apart_from_the_sum: Callable[[], bool], is_first_step: bool) -> None:
        # Looking at the graph takes time, so a script that has no such loops is spared it after its first step.
        if self._has_looped or self.has_checked_inputs or is_first_step:
            self._has_unmarked_backward |= not is_apart_from_the_sum()
        self._require_backwards_in_loops()

    def _require_backwards_in_loops(self) -> None:
        if self._has_looped and self._has_unmarked_backward:
            self._has_looped = self._has_unmarked_backward = False
            raise RuntimeError(
                "isoshard: this step has a loop over micro_batches, and a backward outside it, which each rank would "
                "run with what it happens to have. Call backward in the loop's body, and loop over micro_batches "
                "itself, not over a list of it. Give a loss that counts once a loop of its own, with a count of 1."
            )
