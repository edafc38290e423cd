"""`reproducible`."""

import operator
import os
from collections.abc import Sequence
from typing import NoReturn

import torch
import torch.utils.deterministic
from torch.distributed.fsdp import FullyShardedDataParallel

from .._torch.patching import replace
from .._training import fetching
from .._wrap.runtime.model import live_units
from .._wrap.runtime.reduction_tree import tree_from
from .._wrap.shards import filling
from . import (
    collectives,
    compiling,
    ddp,
    forwards,
    loaders,
    optimizer_states,
    pipelines,
    resuming,
    seeding,
    shard_sums,
    steps,
    stock_updates,
    trainers,
    wrapping,
)
from .clock import Clock, running_clock, start_clock
from .micro_batches import checked_count
from .replacing import replace_fsdp2
from .run import Run

_THREADS_AT_IMPORT = torch.get_num_threads()


def reproducible(
    seed: int = 0, *, fan_in: Sequence[int] | None = None, allow: Sequence[str] = (), micro_batches: int | None = None
) -> None:
    """From now on, this process's script gives the same weights on any number of ranks, or an error that says why not.

    Call it on every rank, before building the model. `micro_batches` is their number in a step, over all ranks. It
    overrides a trainer's accumulation, and a loop of your own must have that many. `fan_in` is as for
    `set_reduction_tree`, and replaces the default tree. Each name in `allow` lifts one of the errors for what may or
    may not be exact. docs/reproducible.md has all that it changes.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or not -(1 << 63) <= operator.index(seed) < 1 << 64:
        raise ValueError(f"isoshard: the seed is {seed!r}. Use a whole number that fits in 64 bits.")
    count = None if micro_batches is None else checked_count(micro_batches)
    run = Run(operator.index(seed), None if fan_in is None else tree_from(fan_in).fan_in, count)
    if (clock := running_clock()) is None and any(not unit.is_fake for unit in [*live_units.values()]):
        raise RuntimeError("isoshard: a model is already wrapped. Call reproducible() before building the model.")
    fetching.train_on_this_thread()
    if clock is None:
        _install(start_clock(run, allow))
    else:
        clock.restart(run, allow)


def _install(clock: Clock) -> None:
    forwards.watch(clock)
    _pin_operators()
    replace_fsdp2()
    ddp.replace()
    _refuse_fsdp1()
    seeding.watch(clock)
    collectives.watch(clock)
    filling.make_exact(True)
    stock_updates.replace()
    shard_sums.make_exact()
    wrapping.watch(clock)
    loaders.watch(clock)
    steps.watch(clock, [compiling.specialize_on_every_input(), pipelines.watch(clock), trainers.require_adapted])
    resuming.watch(clock)
    optimizer_states.allow_missing()
    trainers.adapt_to_reproducible_mode(clock)


def _pin_operators() -> None:
    if torch.get_num_threads() == _THREADS_AT_IMPORT and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(os.environ):
        torch.set_num_threads(1)
    # Where it is unset, trainers divide the cores among the ranks.
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not torch.are_deterministic_algorithms_enabled():
        # Filling new memory costs a pass over every tensor, and helps only a program that reads what it never wrote.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=False)
    torch.backends.cudnn.benchmark = False
    # Most scripts for images turn it on. cuDNN would then choose its algorithms by timing them, on each rank.
    flag = vars(cudnn := type(torch.backends.cudnn))["benchmark"]
    replace(cudnn, "benchmark", property(lambda _: flag.getter(), lambda *_: None))


def _refuse_fsdp1() -> None:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "isoshard: in reproducible mode, FullyShardedDataParallel would sum gradients in an order that depends on "
            "the ranks. Use FSDP2 (fully_shard) in its place."
        )

    replace(FullyShardedDataParallel, "__init__", refuse)
