"""Hugging Face Accelerate. The loop is the script's own, so it counts this rank's batches, as in stock."""

import dataclasses
import importlib
import math
import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..._torch.internals import uncompiled
from ..._torch.patching import around
from ..._wrap.runtime.model import live_units
from .. import dealing, scaling, step_size
from ..clock import Clock
from ..findings import Finding
from . import accelerate_loaders, gathering
from .replicas import replicate_if_unwrapped

IS_A_TRAINERS = "_isoshard_is_a_trainers"
_SCRIPTS_ACCUMULATION = "_isoshard_accumulation"
_PREPARED_SCHEDULE = Finding(
    "Accelerate steps a prepared scheduler once for each rank",
    "Leave it unprepared, step it only if accelerator.sync_gradients, and give it lengths in optimizer steps. One "
    "whose lengths are multiplied by accelerator.num_processes may be right as it is.",
    allow="schedule",
)
_OWN_ACCUMULATION = Finding(
    "the script accumulates more than Accelerate knows of, so it divides its loss by a number that follows the ranks",
    "Give the Accelerator the gradient_accumulation_steps, and leave the division to it.",
    allow="mean",
)

passes: accelerate_loaders.Passes  # It is set once Accelerate has been imported.


def allow_fsdp_anywhere(module: Any) -> None:
    """Accelerate drops an FSDP configuration without a word on CPU ranks, and in a single process."""

    @around(module.AcceleratorState, "__init__")
    def _(start: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
        start(state, *args, **kwargs)
        kinds, plugin = module.DistributedType, kwargs.get("fsdp_plugin")
        if plugin is None or plugin.fsdp_version != 2 or state.distributed_type not in (kinds.MULTI_CPU, kinds.NO):
            return
        if state.num_processes == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise RuntimeError(
                "isoshard: this script was started on several ranks, and Accelerate runs each of them alone. Pass "
                "cpu=True to the Accelerator, or use_cpu=True to the TrainingArguments."
            )
        if not dist.is_initialized():
            dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)
        state.distributed_type = module.PartialState().distributed_type = kinds.FSDP
        state.fsdp_plugin = plugin


def adapt(clock: Clock, module: Any) -> None:
    global passes
    passes = accelerate_loaders.adapt(clock, module, importlib.import_module("accelerate.data_loader"))
    gathering.adapt(module.Accelerator, importlib.import_module("accelerate.utils.operations"))

    @around(module.Accelerator, "backward")
    def _(backward: Callable[..., None], accelerator: Any, loss: Tensor, **kwargs: Any) -> None:
        ranks, accumulation = gathering.place()[1], accelerator.gradient_accumulation_steps
        # Under context parallelism the script expects a mean over the parts of a micro-batch, too.
        parts = gathering.count_peers("cp")
        if scaling.are_losses_divided():
            return backward(accelerator, loss if parts == 1 else loss / parts, **kwargs)
        if not scaling.take_over([*live_units.values()], ranks * parts):
            return backward(accelerator, loss, **kwargs)
        if not (accelerator.step or accelerator.gradient_state.end_of_dataloader):
            _note_own_stepping(clock)
        if clock.wave >= accumulation and ranks.bit_count() > 1:
            clock.findings.add(_OWN_ACCUMULATION)
        total = (passes.micro_batches or accumulation * ranks) * parts
        with scaling.losses_are_divided(), patch.dict(accelerator.gradient_state.plugin_kwargs, num_steps=total):
            return backward(accelerator, loss, **kwargs)

    @around(module.Accelerator, "prepare")
    def _(prepare: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if _SCRIPTS_ACCUMULATION not in vars(accelerator) and any(isinstance(each, Optimizer) for each in args):
            _size_steps(clock, accelerator, None)
        return prepare(accelerator, *args, **kwargs)

    @around(module.Accelerator, "prepare_model")
    def _(
        prepare: Callable[..., nn.Module],
        accelerator: Any,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> nn.Module:
        if evaluation_mode or not (accelerator.distributed_type.startswith(("NO", "MULTI_"))):
            return prepare(accelerator, model, device_placement, evaluation_mode)
        prepared = prepare(accelerator, model, device_placement, evaluation_mode=True)  # That leaves out DDP.
        replicate_if_unwrapped(uncompiled(prepared))
        return prepared

    @around(module.Accelerator, "prepare_scheduler")
    def _(prepare: Callable[..., Any], accelerator: Any, scheduler: object) -> Any:
        # Accelerate's own examples make up for it, and nothing shows whether this script does.
        clock.findings.add(*[_PREPARED_SCHEDULE] * _steps_for_each_rank(accelerator))
        return prepare(accelerator, scheduler)

    @around(module.Accelerator, "load_state")
    def _(load: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        clock.run.saved_size = None
        result = load(accelerator, *args, **kwargs)
        accelerator.step = 0  # It counts one rank's micro-batches, of which a step may now have another number.
        _size_steps(clock, accelerator, saved := clock.run.saved_size)
        if saved is not None and saved["ranks"] != gathering.place()[1]:
            _follow_new_rank_count(accelerator, saved["ranks"])
        return result


def _steps_for_each_rank(accelerator: Any) -> bool:
    return bool(accelerator.step_scheduler_with_optimizer and not accelerator.split_batches)


def _size_steps(clock: Clock, accelerator: Any, saved: dict[str, int] | None) -> None:
    if IS_A_TRAINERS in vars(accelerator):
        return
    accumulation = vars(accelerator).setdefault(_SCRIPTS_ACCUMULATION, accelerator.gradient_accumulation_steps)
    ranks = gathering.place()[1]
    clock.run.size = size = step_size.choose(clock.run.micro_batches, accumulation, ranks, saved)
    passes.micro_batches = None if size.micro_batches == accumulation * ranks else size.micro_batches
    for dealer in dealing.dealers_of(accelerator._dataloaders):
        dealer.micro_batches = passes.micro_batches
    if passes.micro_batches is not None:
        accelerator.gradient_accumulation_steps = size.turns
        cause = (
            f"a step has {size.micro_batches} micro-batches ({size.origin}), and the script may count its steps by "
            f"its own accumulation of {accumulation} on each of {ranks} ranks"
        )
        fix = f"Set the accumulation to {size.micro_batches} over the number of ranks."
        clock.findings.require_allowed(Finding(cause, fix, allow="accumulation"))


def _note_own_stepping(clock: Clock) -> None:
    """Without `accumulate`, only the script knows how many micro-batches a step has."""
    if clock.run.size is not None:
        clock.run.size = dataclasses.replace(clock.run.size, micro_batches=0)
    if passes.micro_batches is not None:
        raise RuntimeError(
            "isoshard: the script does not use accelerator.accumulate, so its accumulation cannot be overridden. "
            f"Leave out --micro-batches, and have it accumulate {passes.micro_batches} over the number of ranks."
        )


def _follow_new_rank_count(accelerator: Any, saved_ranks: int) -> None:
    fix, ranks = f"Resume on {saved_ranks} ranks.", gathering.place()[1]
    for prepared in accelerator._schedulers if _steps_for_each_rank(accelerator) else ():
        if not _rescale(prepared.scheduler, saved_ranks, ranks):
            raise RuntimeError(
                f"isoshard: the prepared {type(prepared.scheduler).__name__} has stepped once for each of "
                f"{saved_ranks} ranks, and cannot go on from there on {ranks}. {fix} A LambdaLR "
                "can, if its numbers of steps are multiplied by accelerator.num_processes."
            )


def _rescale(scheduler: Any, saved_ranks: int, ranks: int) -> bool:
    """False unless the schedule, as this script has made it, has the saved rates at the new position."""
    if not isinstance(scheduler, LambdaLR):
        return False
    scheduler.last_epoch = scheduler.last_epoch // saved_ranks * ranks
    parts = zip(scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr(), strict=True)
    return all(math.isclose(base * factor(scheduler.last_epoch), saved) for base, factor, saved in parts)
