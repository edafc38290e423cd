"""Torchtitan. Every rank reads one rank's stream, and keeps its own micro-batches."""

import copy
import dataclasses
import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..._checkpoints import snapshots
from ..._torch.patching import around, on_instance, require_called, wrapping
from ..._training.dealer import IN_TURN
from .. import step_size
from ..clock import Clock
from ..dealing import Turn

_TOKENS = "_isoshard_tokens_in_a_step"


class _Training:
    """One call of `train`. Its methods get the trainer's own as their first argument."""

    def __init__(self, clock: Clock, trainer: Any, undoing: ExitStack) -> None:
        self._clock, self._trainer, self._undoing, context = clock, trainer, undoing, trainer.engine.parallelism_context
        mesh = context.get_mesh("dp") if context.dp_enabled else None
        self._rank: int = 0 if mesh is None else mesh.get_local_rank()
        self._ranks: int = 1 if mesh is None else mesh.size()
        self._count, self._branches = self._ranks, IN_TURN

    def load_checkpoint(self, load: Callable[[], bool]) -> bool:
        run, trainer = self._clock.run, self._trainer
        run.saved_size = None
        is_loaded = load()
        chunks, tokens = trainer.num_pp_microbatches, vars(trainer)[_TOKENS]
        size = step_size.choose_for_trainer(run.micro_batches, chunks, self._ranks, run.saved_size)
        if tokens > 0 and run.micro_batches is None:
            count, rest = divmod(tokens, trainer.config.training.num_tokens_per_microbatch_per_dp_rank)
            if rest or not count:
                raise ValueError(f"isoshard: num_tokens_per_train_step is {tokens}. Make it whole micro-batches.")
            size = dataclasses.replace(size, micro_batches=count, origin="from num_tokens_per_train_step")
        self._count = size.micro_batches
        if self._count % (self._ranks * chunks) and (chunks > 1 or _counts_experts_tokens(trainer.engine)):
            raise RuntimeError(
                f"isoshard: with a pipeline or experts, torchtitan needs a multiple of {self._ranks * chunks} "
                f"micro-batches on these ranks, and a step has {self._count}. Use a rank count that divides them."
            )
        if not trainer.engine.parallelism_context.pp_enabled:
            self._branches = self._clock.branches_for(trainer.engine.model_parts[0], self._ranks)
        trainer.gradient_accumulation_steps = size.turns // chunks
        self._undoing.enter_context(run.in_a_trainer(size))
        return is_loaded

    def deal(self, generate: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        return generate(self._own_of(loader))

    def micro_batch(self, run: Callable[..., Tensor], **kwargs: Any) -> Tensor:
        turn = self._turn(self._clock.next_wave)
        with self._clock.dealt(self._trainer.engine.model_parts[0], turn):
            loss = run(**kwargs)
        return torch.zeros_like(loss) if turn.is_filler else loss

    def _turn(self, number: int) -> Turn:
        return Turn(number, self._count, self._rank, self._ranks, self._branches)

    def _own_of(self, loader: Iterable[Any]) -> Iterator[Any]:
        batches, turns = iter(loader), [*map(self._turn, range(-(-self._count // self._ranks)))]
        wanted = {turn.place for turn in turns}
        while True:
            read = [each if at in wanted else None for at, each in enumerate(itertools.islice(batches, self._count))]
            if len(read) < self._count:
                return
            yield from (_uncounted(read[turn.place]) if turn.is_filler else read[turn.place] for turn in turns)


class _Snapshots:
    """Its methods get the trainer's own as their first argument."""

    def __init__(self, keeper: snapshots.Keeper, trainer: Any) -> None:
        self._keeper, self._engine = keeper, trainer.engine
        optim = trainer.engine.optim
        self._state = list(trainer.engine.model_parts), list(optim.optimizers)
        parts = {"engine": trainer.engine, "loader": trainer.dataloader, "rates": optim.lr_schedulers, "ema": optim.ema}
        self._parts = {name: part for name, part in parts.items() if part is not None}

    def load_checkpoint(self, load: Callable[[], bool]) -> bool:
        if self._keeper.found is None:
            is_loaded = load()
            self._keeper.start_at(self._engine.num_completed_steps or None)
            return is_loaded
        for name, state in self._keeper.load(*self._state).items():
            self._parts[name].load_state_dict(state)
        return True

    def between_steps(self, goes_on: Callable[[], bool]) -> bool:
        def describe() -> tuple[dict[str, Any], Any]:
            return {}, {name: part.state_dict() for name, part in self._parts.items()}

        if is_going_on := goes_on():
            self._keeper.after_step(self._engine.num_completed_steps, *self._state, describe)
        return is_going_on


def _uncounted(batch: Any) -> Any:
    """A filler's tokens are no part of the loss's divisor."""
    filler = copy.copy(batch)
    filler.loss_token_counts, filler.routing_token_counts = 0 * batch.loss_token_counts, 0 * batch.routing_token_counts
    return filler


def _counts_experts_tokens(engine: Any) -> bool:
    """A filler's would shift the balancing."""
    return any("tokens_per_expert" in name for part in engine.model_parts for name, _ in part.named_buffers())


def adapt(clock: Clock, module: Any) -> None:
    configs = importlib.import_module("torchtitan.components.data.loader").BaseDataLoader.Config

    @around(module.Trainer, "__init__")
    def _(start: Callable[..., None], trainer: Any, config: Any) -> None:
        def build(build: Callable[..., Any], own: object, **options: Any) -> Any:
            return build(own, **options | ({"dp_world_size": 1, "dp_rank": 0} if own is config.dataloader else {}))

        vars(trainer)[_TOKENS] = config.training.num_tokens_per_train_step
        # It would demand that the ranks divide the step.
        with (
            patch.object(config.training, "num_tokens_per_train_step", -1),
            patch.object(configs, "build", wrapping(configs.build, build)),
        ):
            start(trainer, config)

    @around(module.Trainer, "train", is_checked=True)
    def _(train: Callable[[Any], None], trainer: Any) -> None:
        engine = trainer.engine
        if engine._forward_backward_cuda_graph_enabled or engine.sdc_replayer is not None:
            raise RuntimeError(
                "isoshard: torchtitan would replay micro-batches, where isoshard cannot seed or number them. In "
                "reproducible mode, set training.disable_cuda_graphs, and leave sdc_replayer unset."
            )
        with ExitStack() as undoing:
            if (keeper := snapshots.begin(trainer.config.dump_folder)) is not None:
                kept = _Snapshots(undoing.enter_context(keeper), trainer)
                undoing.enter_context(on_instance(engine, "load_checkpoint", kept.load_checkpoint))
                undoing.enter_context(on_instance(trainer, "should_continue_training", kept.between_steps))
            training = _Training(clock, trainer, undoing)
            undoing.enter_context(on_instance(engine, "load_checkpoint", training.load_checkpoint))
            undoing.enter_context(on_instance(engine, "_non_pp_forward_backward_microbatch", training.micro_batch))
            undoing.enter_context(on_instance(trainer, "microbatch_generator", training.deal))
            train(trainer)


def require_adapted(trainer: Any, _: type) -> None:
    marking = [] if trainer.engine.parallelism_context.pp_enabled else ["_non_pp_forward_backward_microbatch"]
    require_called("torchtitan", "Trainer.train", "load_checkpoint", "microbatch_generator", *marking)
