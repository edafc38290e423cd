"""Lets the ranks of a replicated model have different numbers of inputs, under torch's `Join`.

A rank that has run out has *joined*. Each forward on the others tells it what to take part in.
"""

from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from ... import _C
from ..._torch.internals import is_joining, set_not_joining
from . import replicas
from .engines import share_json
from .model import Model


class _Intent(NamedTuple):
    records_graph: bool
    copies_buffers: bool
    synchronises: bool


class Joining(JoinHook):
    def __init__(self, joinable: Any, model: Model, divides_by_all_ranks: bool) -> None:
        if any(not unit.placing.is_replicated or unit.engine is not model.root.engine for unit in model.units):
            raise NotImplementedError(
                "isoshard: Join needs a model whose units are all replicated, on one mesh. For a sharded model, use "
                "MicroBatchSampler, whose fillers even out the ranks."
            )
        self._joinable, self._model = joinable, model
        self._engine = model.root.engine
        self._step = _C.Step(self._engine, [unit.core for unit in model.units], None, None, 1)
        averaging = [unit for unit in model.units if not unit.core.behaviour().divide_factor]
        self._averaging = [] if divides_by_all_ranks else averaging
        self._exchanges_before: int | None = None  # Set while joined ranks may be waiting for a backward.
        model.join_forward = self._before_forward

    def _before_forward(self) -> bool:
        """Returns whether it has prepared the model."""
        if not is_joining(self._joinable):
            return False
        if self._model.root.core.is_reproducible:
            raise RuntimeError(
                "isoshard: in reproducible mode, Join would make the bits depend on the ranks. Leave it out, and give "
                "every rank the whole dataset: the loader then evens out the last step."
            )
        if self._exchanges_before == self._count_exchanges():  # The last forward has had no backward yet.
            self._step.stand_by(False)
        Join.notify_join_context(self._joinable)
        records_graph = torch.is_grad_enabled()
        copies_buffers = records_graph and self._model.take_turn_for_buffers()
        synchronises = records_graph and any(unit.core.behaviour().sync_gradients for unit in self._model.units)
        _, active = self._meet(_Intent(records_graph, copies_buffers, synchronises))
        self._exchanges_before = self._count_exchanges() if synchronises and active < self._engine.ranks else None
        return True

    def main_hook(self) -> None:
        for unit in self._model.units:
            unit.core.discard_kept_gradients()
        if self._meet(None)[0].synchronises:
            self._step.stand_by(True)

    def post_hook(self, is_last_joiner: bool) -> None:
        """The ranks that joined early have missed some steps."""
        self._model.join_forward = None
        set_not_joining(self._joinable)
        for unit in self._averaging:
            unit.configure(divide_factor=None)
        answers = self._engine.share("the end of Join", bytes([is_last_joiner]))
        for unit in self._model.units:
            unit.groups[0].store.has_new_values = True
        replicas.keep_in_step(self._model.units, source=max(rank for rank, last in enumerate(answers) if last[0]))

    def _meet(self, own: _Intent | None) -> tuple[_Intent, int]:
        """Returns what the ranks that have not joined are doing, and their number."""
        messages = share_json(self._engine, "a forward under Join", own)
        intents = {rank: _Intent(*intent) for rank, intent in enumerate(messages) if intent}
        if len(set(intents.values())) > 1:
            raise RuntimeError(
                "isoshard: under Join, some ranks ran this forward under no_sync or no_grad, and some did not. Do the "
                "same on every rank that still has inputs."
            )
        intent = intents[source := max(intents)]
        if intent.records_graph:
            self._model.link()
            replicas.keep_in_step(self._model.units, with_buffers=intent.copies_buffers, source=source)
        for unit in self._averaging if intent.synchronises else ():
            unit.configure(divide_factor=None if len(intents) == len(messages) else len(intents))
        return intent, len(intents)

    def _count_exchanges(self) -> int:
        return sum(unit.core.stats().exchanges for unit in self._model.units)
