"""Finds a rank that computes wrongly, by having others compute the same.

A filler repeats another rank's micro-batch anyway, so its forward is a second opinion that costs nothing. Otherwise all
ranks repeat one micro-batch together, since a sharded model needs them all: the model's forward from the same
arguments, and its backward from the same gradients of its outputs. Their terms are fingerprinted, and dropped.
"""

import contextlib
import copy
import functools
import inspect
import io
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.pytrees import map_tensors, tensors_in
from ..._training import seeds
from ..._training.dealer import Dealer
from ..._wrap.runtime import listeners
from ..._wrap.runtime.engines import share_json
from ..._wrap.runtime.unit import Unit
from .totals import blame, listed, minority_ranks
from .watching import OnHost, Taken, WatchedModel

_PURPOSE = "the ledger's recheck"
_DROPPED = -1  # The index for which `Dealer.hold` drops the gradients.
_OFF = "Leave out recheck_every, or ISOSHARD_RECHECK."


@dataclass
class _Recipe:
    """All that a micro-batch's terms follow from, beside the weights."""

    micro_batch: int
    arguments: Any
    generators: seeds.States
    autocast: torch.dtype | None
    gradients: list[tuple[int, Tensor]] = field(default_factory=list)  # Each with its output's place.
    forwards: int = 1


class Rechecker:
    """Every rank calls it alike."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._steps = self._turns = 0
        self._source = 0  # The rank whose micro-batch is repeated.
        self._has_passed = False
        self._covered: set[int] = set()  # The ranks that fillers have checked since the last turn.
        self._suspected_fault: str | None = None
        self._is_due = False
        self._root: Unit | None = None
        self._recipe: _Recipe | None = None
        self._is_capturing = False

    def begin_step(self, root: Unit, ranks_in_job: int) -> None:
        if root.engine.ranks != ranks_in_job or len(root.modules) > 1:
            raise RuntimeError(f"isoshard: only a job that is data-parallel throughout can be rechecked. {_OFF}")
        is_turn, self._steps = self._steps % self._every == 0, self._steps + 1
        self._is_due = (is_turn and len(self._covered) < ranks_in_job) or self._suspected_fault is not None
        self._covered = set() if is_turn else self._covered
        self._root, self._recipe, self._source = root, None, self._turns % ranks_in_job

    def before_forward(self, root: Unit, micro_batch: int, arguments: Any) -> None:
        """Not for a filler."""
        has_experts = any(group.engine is not root.engine for unit in root.model.units for group in unit.groups)
        if root is not self._root or has_experts:
            raise RuntimeError(f"isoshard: only one wrapped model on one mesh can be rechecked. Wrap its root. {_OFF}")
        self._is_capturing = self._is_due and self._recipe is None and root.engine.rank == self._source
        if self._is_capturing:
            kind = root.device.type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            copies = map_tensors(_host_copy, arguments)
            self._recipe = _Recipe(micro_batch, copy.deepcopy(copies), seeds.States(), autocast)
        elif self._recipe is not None and self._recipe.micro_batch == micro_batch:
            self._recipe.forwards += 1

    def after_forward(self, output: Any) -> None:
        def keep(recipe: _Recipe, place: int, gradient: Tensor | None) -> None:
            if gradient is not None:
                recipe.gradients.append((place, _host_copy(gradient)))

        if self._is_capturing and self._recipe is not None:
            for place, tensor in enumerate(_with_graph(output)):
                tensor.register_hook(functools.partial(keep, self._recipe, place))
        self._is_capturing = False

    def note_forwards(self, forwards: list[tuple[int, int, int]], step: int) -> None:
        """Takes the fingerprints of all ranks' forwards in a step with fillers."""
        by_inputs: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for given, returned, rank in forwards:
            by_inputs[given].append((rank, returned))
        for outputs in by_inputs.values():
            if len(by_rank := dict(outputs)) > 1:
                self._covered |= by_rank.keys()
                if len(set(by_rank.values())) > 1:
                    self._suspected_fault = f"in step {step}, the same inputs gave different outputs. {blame(by_rank)}"

    def check(self, model: WatchedModel, taken: list[Taken]) -> str | None:
        """Call it after the step's backwards, before the weights change. Returns what is wrong."""
        if not self._is_due or self._root is None:
            return None
        root, source, recipe = self._root, self._source, self._recipe
        self._is_due, self._recipe, self._turns = False, None, self._turns + 1
        own = [each for each in taken if each.array == "terms" and recipe and each.micro_batch == recipe.micro_batch]
        if (recipe := _from_rank(source, root, recipe if own else None)) is None:
            self._is_due = self._suspected_fault is not None
            return None
        totals = [_total_of(own), _total_of(_repeat(root, model, recipe))]
        originals, repeats = zip(*share_json(root.engine, _PURPOSE, totals), strict=True)
        verdict = self._judge(originals[source], dict(enumerate(repeats)), source, recipe.micro_batch)
        suspected, self._suspected_fault = self._suspected_fault, None
        return verdict or suspected

    def _judge(self, original: int, repeats: dict[int, int], source: int, micro_batch: int) -> str | None:
        repeated = f"all ranks repeated rank {source}'s micro-batch {micro_batch}"
        if set(repeats.values()) == {original}:
            self._has_passed = True
            return None
        if faulty := minority_ranks(repeats):
            return f"{repeated}, and {listed(faulty)} got other gradients than the majority."
        if len(repeats) == 2 and repeats[1 - source] == original:
            return f"{repeated}, and rank {source} got other gradients than at first, and than rank {1 - source}."
        if not self._has_passed:
            raise RuntimeError(
                f"isoshard: {repeated}, and the gradients differ. This is the first check, so the model is probably "
                "not repeatable: an operator is not deterministic, a buffer changes, or the loss uses more than the "
                f"model's outputs. Otherwise a rank is faulty. Call isoshard.reproducible(). {_OFF}"
            )
        if faulty is not None:
            return f"{repeated}. They agree, so rank {source} computed it wrongly at first."
        return f"{repeated}, and their gradients differ. {blame(repeats)}"


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _with_graph(output: Any) -> list[Tensor]:
    return [tensor for tensor in dict.fromkeys(tensors_in(output)) if tensor.grad_fn is not None]


def _total_of(terms: list[Taken]) -> int:
    return sum(int(values.sum()) for _, values in OnHost(terms).arrays()) & 0xFFFFFFFF


def _from_rank(source: int, root: Unit, recipe: _Recipe | None) -> _Recipe | None:
    """Collective. `None` if that rank had no micro-batch."""
    content, problem = io.BytesIO(), None
    if recipe is not None and (recipe.forwards > 1 or len(dict(recipe.gradients)) < len(recipe.gradients)):
        problem = "it has several forwards or backwards"
    elif recipe is not None:
        try:
            torch.save(recipe, content)
        except Exception as error:
            problem = f"its arguments cannot be pickled ({error})"
    size, problem = share_json(root.engine, _PURPOSE, [content.tell(), problem])[source]
    if problem:
        raise RuntimeError(f"isoshard: a micro-batch cannot be rechecked, since {problem}. {_OFF}")
    if not size:
        return None
    is_source = root.engine.rank == source
    sent = torch.frombuffer(content.getbuffer(), dtype=torch.uint8) if is_source else None
    parcel = torch.empty(size, dtype=torch.uint8, device=root.device) if sent is None else sent.to(root.device)
    root.engine.broadcast(_PURPOSE, [parcel], source)
    return torch.load(io.BytesIO(parcel.cpu().numpy().data), weights_only=False)  # type: ignore[no-any-return]


def _repeat(root: Unit, model: WatchedModel, recipe: _Recipe) -> list[Taken]:
    """Collective. It leaves the gradients, the buffers and the generators as they were."""
    module: nn.Module = root.modules[0]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    dealer = Dealer(root.model.units)
    try:
        dealer.hold(_DROPPED)
        with listeners.silenced(), seeds.restoring(seeds.States()), torch.enable_grad():
            recipe.generators.restore()
            args, kwargs = map_tensors(lambda tensor: tensor.to(root.device), recipe.arguments)
            with torch.autocast(root.device.type, recipe.autocast) if recipe.autocast else contextlib.nullcontext():
                outputs = _with_graph(module(*args, **kwargs))
            gradients = {outputs[place]: gradient.to(outputs[place].device) for place, gradient in recipe.gradients}
            # One output may lead to another, as logits do to a loss. What was kept is the total of both ways.
            for output, gradient in gradients.items():
                output.register_hook(lambda _, gradient=gradient: gradient)
            inspect.unwrap(torch.autograd.backward)(list(gradients), list(gradients.values()))
    finally:
        dealer.hold(None)
        for buffer, values in buffers:
            buffer.data.copy_(values)
    return model.take_terms(None)
