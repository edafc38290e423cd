"""PyTorch Lightning."""

import copy
import functools
import importlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from ..._torch.internals import replace_batch_sampler
from ..._torch.patching import around, require_called, wrapping
from ..._wrap.api.modules import register_fsdp_forward_method
from ..._wrap.runtime.model import named_units
from .. import dealing, scaling
from ..clock import Clock
from .replicas import replicate_if_unwrapped

KEY, VERSION = "isoshard_data", 1


@dataclass
class _Data:
    """Where a trainer is in its data."""

    dealer: dealing.DealtBatches | None = None
    # Lightning counts an epoch as done when `max_steps` ends it early.
    epochs_behind: int = 0
    resumed_epoch: int | None = None


_data: "weakref.WeakKeyDictionary[Any, _Data]" = weakref.WeakKeyDictionary()


def adapt(clock: Clock, package: Any) -> None:
    def part(name: str) -> Any:
        return importlib.import_module(f"{package.__name__}.{name}")

    _replace_ddp(part("strategies"))
    _mark_and_scale(clock, part("loops.optimization.automatic"), part("loops.optimization.manual"))
    _deal(clock, part("trainer.connectors.data_connector"), part("loops.training_epoch_loop"))
    _keep_place_in_data(part("trainer.connectors.checkpoint_connector"))


def require_adapted(trainer: Any, _: type) -> None:
    is_automatic = trainer.lightning_module.automatic_optimization
    running = ("_AutomaticOptimization.run", "_AutomaticOptimization._make_closure") if is_automatic else ()
    loading = "_DataConnector._prepare_dataloader", "_TrainingEpochLoop.on_run_start"
    for target in (*(running or ["_ManualOptimization.run"]), *loading):
        require_called("lightning", target)


def _replace_ddp(strategies: Any) -> None:
    def replicate(strategy: Any) -> None:
        if replicate_if_unwrapped(strategy.lightning_module):
            register_fsdp_forward_method(strategy.lightning_module, "training_step")

    @around(strategies.DDPStrategy, "configure_ddp")
    def _(_configure: object, strategy: Any) -> None:
        if strategy._ddp_comm_hook is not None:
            raise RuntimeError("isoshard: in reproducible mode, the order of the sum is fixed. Remove ddp_comm_hook.")
        replicate(strategy)

    @around(strategies.SingleDeviceStrategy, "setup_optimizers")
    def _(set_up: Callable[..., None], strategy: Any, trainer: Any) -> None:
        replicate(strategy)
        set_up(strategy, trainer)


def _place_of(trainer: Any) -> tuple[int, int]:
    options = trainer.distributed_sampler_kwargs or {}
    return options.get("rank", 0), options.get("num_replicas", 1)


def _mark_and_scale(clock: Clock, automatic: Any, manual: Any) -> None:
    def run_marked(run: Callable[..., Any], loop: Any, *args: Any) -> Any:
        dealer = _data.get(loop.trainer, _Data()).dealer
        if dealer is not None and dealer.ends_with_filler and loop.trainer.is_last_batch:
            clock.expect_filler(clock.next_wave)
        with clock.marked():
            return run(loop, *args)

    around(automatic._AutomaticOptimization, "run", is_checked=True)(run_marked)
    around(manual._ManualOptimization, "run", is_checked=True)(run_marked)

    @around(automatic._AutomaticOptimization, "_make_closure", is_checked=True)
    def _(make: Callable[..., Any], loop: Any, *args: Any) -> Any:
        closure, trainer, ranks = make(loop, *args), loop.trainer, _place_of(loop.trainer)[1]
        if closure._backward_fn is None or not scaling.take_over(named_units(trainer.lightning_module), ranks):
            return closure

        def divided_step(step: Callable[[], Any]) -> Any:
            loop.output_result_cls = _result_divided_by(ranks, automatic.ClosureResult)
            try:
                return step()
            finally:
                del loop.output_result_cls

        def divided_backward(backward: Callable[[Any], None], loss: Any) -> None:
            with scaling.losses_are_divided():
                backward(loss)

        closure._step_fn = wrapping(closure._step_fn, divided_step)
        closure._backward_fn = wrapping(closure._backward_fn, divided_backward)
        return closure


@functools.cache
def _result_divided_by(ranks: int, base: Any) -> type:
    class Result(base):
        @classmethod
        def from_training_step_output(cls, output: Any, normalize: int = 1) -> Any:
            result = base.from_training_step_output(output, normalize * ranks)
            if result.loss is not None:
                result.loss *= ranks  # Callbacks see this one.
            return result

    return Result


def _deal(clock: Clock, data_connector: Any, epoch_loop: Any) -> None:
    @around(data_connector._DataConnector, "_prepare_dataloader", is_checked=True)
    def _(prepare: Callable[..., Any], connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        trainer = connector.trainer
        is_ours = (
            mode == "train" and trainer._accelerator_connector.use_distributed_sampler and dealing.can_deal(loader)
        )
        if not is_ours or isinstance(loader.sampler, DistributedSampler):
            return prepare(connector, loader, shuffle=shuffle, mode=mode)
        own = copy.copy(dealing.as_map_style(loader))
        # On several ranks Lightning shuffles these in this way, so a step has the samples that it would have had.
        is_plain = (
            isinstance(loader.sampler, RandomSampler | SequentialSampler) and type(loader.batch_sampler) is BatchSampler
        )
        if is_plain:
            order: DistributedSampler[int] = DistributedSampler(
                loader.dataset, 1, 0, shuffle=not trainer.overfit_batches
            )
            replace_batch_sampler(own, BatchSampler(order, loader.batch_size, loader.drop_last))
        dealer = _data.setdefault(trainer, _Data()).dealer = dealing.deal(own, clock, *_place_of(trainer))
        dealer.seed_attribute = "seed" if is_plain else None
        return own

    @around(epoch_loop._TrainingEpochLoop, "on_run_start", is_checked=True)
    def _(start: Callable[..., None], loop: Any, fetcher: Any) -> None:
        data = _data.get(loop.trainer, _Data())
        if data.dealer is not None:
            done, epoch = loop.batch_progress.current.ready, loop.trainer.fit_loop.epoch_progress.current.processed
            if data.resumed_epoch is not None:
                data.epochs_behind = epoch - data.resumed_epoch - (0 if done else 1)
            data.dealer.set_epoch(epoch - data.epochs_behind)
            data.dealer.waves_to_skip = 0  # An epoch that was resumed at its end never reads its loader.
            if data.resumed_epoch is not None or loop.restarting:
                # Lightning would go on from the epoch's first batch, and may have begun to read another epoch.
                data.dealer.waves_to_skip, data.resumed_epoch = done, None
                iter(fetcher)
        start(loop, fetcher)


def _keep_place_in_data(checkpoint_connector: Any) -> None:
    @around(checkpoint_connector._CheckpointConnector, "dump_checkpoint")
    def _(dump: Callable[..., dict[str, Any]], connector: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint, trainer = dump(connector, *args, **kwargs), connector.trainer
        dealer = _data.get(trainer, _Data()).dealer
        epoch = None if dealer is None else dealer.epoch
        return checkpoint | {KEY: {"version": VERSION, "ranks": _place_of(trainer)[1], "epoch": epoch}}

    @around(checkpoint_connector._CheckpointConnector, "restore_loops")
    def _(restore: Callable[[Any], None], connector: Any) -> None:
        checkpoint, trainer = connector._loaded_checkpoint, connector.trainer
        if KEY in checkpoint and "loops" in checkpoint and trainer.state.fn == "fit":
            saved = checkpoint[KEY]
            if saved["version"] != VERSION:
                raise RuntimeError(
                    f"isoshard: the checkpoint's '{KEY}' has version {saved['version']}. Upgrade isoshard."
                )
            _data.setdefault(trainer, _Data()).resumed_epoch = saved["epoch"]
            progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            _recount(progress, saved["ranks"], _place_of(trainer)[1])
        restore(connector)


def _recount(progress: dict[str, Any], saved_ranks: int, ranks: int) -> None:
    """Lightning counts one rank's batches, and the same data makes another number of them on another rank count."""
    ready = progress["current"]["ready"]
    if saved_ranks != ranks:
        change = -(-ready * saved_ranks // ranks) - ready
        for span in ("current", "total"):
            progress[span] = {stage: max(0, count + change) for stage, count in progress[span].items()}
