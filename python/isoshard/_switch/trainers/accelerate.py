"""Hugging Face Accelerate."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from ..._torch.internals import uncompiled
from ..._torch.patching import around, replace, require_called
from ..._wrap.runtime.model import live_units
from .. import dealing, loaders, scaling
from ..clock import Clock
from ..findings import Finding
from ..intake import Pass
from .replicas import replicate_if_unwrapped

_SHUFFLE = "Make the training loader with shuffle=True or drop_last=True, and isoshard deals it."
# Properties of an accelerator that have other values for a while.
_overrides: ContextVar[dict[str, int] | None] = ContextVar("overrides", default=None)
_is_for_trainer = False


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


@contextmanager
def pretending(**values: int) -> Iterator[None]:
    token = _overrides.set((_overrides.get() or {}) | values)
    try:
        yield
    finally:
        _overrides.reset(token)


def _pretended(name: str, real: Any, accelerator: object) -> Any:
    return (_overrides.get() or {}).get(name) or real.fget(accelerator)


@contextmanager
def loading_for_trainer() -> Iterator[None]:
    """The loaders that are prepared in it are surely for training."""
    global _is_for_trainer
    _is_for_trainer = True
    try:
        yield
    finally:
        _is_for_trainer = False


def dealer_of(loader: object) -> dealing.DealtBatches | None:
    sampler = getattr(loader, "batch_sampler", None)
    while sampler is not None and not isinstance(sampler, dealing.DealtBatches):
        sampler = getattr(sampler, "batch_sampler", None)
    return sampler


def is_data_parallel_alone(accelerator: Any) -> bool:
    config = getattr(accelerator, "parallelism_config", None)
    return config is None or config.non_data_parallel_size == 1


def adapt(clock: Clock, module: Any) -> None:
    data_loader = importlib.import_module("accelerate.data_loader")

    for name in ("num_processes", "gradient_accumulation_steps"):
        real = getattr(module.Accelerator, name)
        replace(module.Accelerator, name, real.getter(functools.partial(_pretended, name, real)))

    @around(module.Accelerator, "backward")
    def _(backward: Callable[..., None], accelerator: Any, loss: Tensor, **kwargs: Any) -> None:
        ranks = accelerator.num_processes
        if scaling.are_losses_divided() or not is_data_parallel_alone(accelerator):
            return backward(accelerator, loss, **kwargs)
        if not scaling.take_over([*live_units.values()], ranks):
            return backward(accelerator, loss, **kwargs)
        total = accelerator.gradient_accumulation_steps * ranks
        with scaling.losses_are_divided(), pretending(gradient_accumulation_steps=total):
            return backward(accelerator, loss, **kwargs)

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
        if accelerator.step_scheduler_with_optimizer and not accelerator.split_batches:
            cause = "Accelerate steps a prepared scheduler once for each rank"
            fix = "Multiply its numbers of steps by accelerator.num_processes, or leave it unprepared."
            clock.object_to(cause, fix, is_error=False)
            # Accelerate's own examples make up for it, and nothing shows whether this script does.
            if accelerator.is_main_process and accelerator.num_processes > 1:
                warnings.warn(f"isoshard: {cause}. {fix}", stacklevel=2)
        return prepare(accelerator, scheduler)

    @around(module.Accelerator, "load_state")
    def _(load: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(accelerator, *args, **kwargs)
        accelerator.step = 0  # It counts one rank's micro-batches, of which a step may now have another number.
        return result

    @around(module.Accelerator, "prepare_data_loader")
    def _(prepare: Callable[..., Any], accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(accelerator, data_loader, *args, **kwargs)
        if prepared is not data_loader:
            require_called("accelerate", "accelerator.prepare_data_loader")
        return prepared

    @around(module, "prepare_data_loader", is_checked=True)
    def _(prepare: Callable[..., Any], loader: DataLoader[Any], *args: Any, **options: Any) -> Any:
        is_for_training = _is_for_trainer or loader.drop_last or isinstance(loader.sampler, RandomSampler)
        mesh = options.get("torch_device_mesh")
        has_other_dims = mesh is not None and not set(mesh.mesh_dim_names) <= {"dp_replicate", "dp_shard"}
        if not is_for_training or not dealing.can_deal(loader) or options.get("split_batches") or has_other_dims:
            prepared = prepare(loader, *args, **options)
            prepared.isoshard_findings = [Finding(*each) for each in _findings_about(loader, options)]
            return prepared
        alone = {"num_processes": 1, "process_index": 0, "dispatch_batches": False, "torch_device_mesh": None}
        prepared = prepare(dealing.as_map_style(loader), *args, **options | alone)
        place = options["process_index"], options["num_processes"]
        # Scripts gather a value for each sample, and count on every rank having as many.
        completes_last = options.get("even_batches", True)
        dealer = dealing.deal(prepared.base_dataloader, clock, *place, completes_last)
        is_seedable = isinstance(getattr(dealer.source, "sampler", None), data_loader.SeedableRandomSampler)
        if is_seedable and options.get("data_seed") is None:
            dealer.seed_attribute = "initial_seed"  # It has this rank's own, which a resume would not change.
        return prepared

    for kind in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
        around(kind, "__iter__")(lambda iterate, loader: _announcing(iterate(loader), loader, clock))


def _announcing(batches: Iterator[Any], loader: Any, clock: Clock) -> Iterator[Any]:
    """Its loaders read a batch ahead, so only they know which one the script has."""
    dealer, step, wave = dealer_of(loader), clock.run.step, clock.next_wave
    source = Pass(is_dealt=True, findings=[*vars(loader).get("isoshard_findings", ())])
    vars(loader.base_dataloader)[loaders.ANNOUNCED] = clock.run.rank, clock.run.ranks
    try:
        for batch in batches:
            if clock.run.step != step:
                step, wave = clock.run.step, 0
            if dealer is not None:
                dealer.last_batch = batch if loader.end_of_dataloader else None
                if loader.end_of_dataloader and dealer.ends_with_filler:
                    clock.expect_filler(wave)
            wave += 1
            clock.note_batch(source)
            yield batch
        clock.note_end_of(source, is_whole=True)
    finally:
        clock.note_end_of(source, is_whole=False)


def _findings_about(loader: DataLoader[Any], options: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """If it turns out to be for training."""
    if options.get("split_batches"):
        yield "split_batches cuts each batch by the number of ranks", "Leave it off, and use a smaller batch size."
    elif not getattr(loader, "in_order", True):
        yield "the loader gives out batches in the order in which its workers finish them", "Leave in_order on."
    elif not hasattr(loader.dataset, "__getitem__") or not hasattr(loader.dataset, "__len__"):
        yield "Accelerate divides a stream by the number of ranks", _SHUFFLE
    elif len(loader) % options["num_processes"] or len(loader.dataset) % (loader.batch_size or 1):
        yield "Accelerate repeats samples at the end of an epoch, by the number of ranks", _SHUFFLE
