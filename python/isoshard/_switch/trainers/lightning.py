"""PyTorch Lightning. Its loop has one rank's loader and counters, and each turn of it runs a whole wave of batches."""

import importlib
import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from ..._checkpoints import snapshots
from ..._torch.internals import version_of
from ..._torch.patching import around, on_instance, replace, require_called, wrapping
from ..._wrap.api.modules import register_fsdp_forward_method
from ..._wrap.runtime.model import named_units
from .. import scaling
from ..clock import Clock
from ..dealing import Turn
from ..findings import Finding
from . import lightning_validation
from .lightning_data import Fit, place_of
from .lightning_logs import Logs
from .lightning_snapshots import FitSnapshots
from .lightning_validation import is_overridden
from .replicas import replicate_if_unwrapped

_CHANGES_IN_A_HOOK = Finding(
    "on_train_batch_end changes the module, and one rank would call it for every micro-batch",
    "Make that change in optimizer_step instead.",
    allow="batch-hooks",
)
_UNEVEN_EPOCH = Finding(
    "the script steps its optimizers itself, and the ranks do not divide the epoch's batches",
    "Use a number of samples that makes whole steps, or automatic optimization.",
    allow="uneven-epoch",
)


def adapt(clock: Clock, package: Any) -> None:
    def part(name: str) -> Any:
        return importlib.import_module(f"{package.__name__}.{name}")

    fits: weakref.WeakKeyDictionary[Any, Fit] = weakref.WeakKeyDictionary()
    logs = Logs(part("trainer.connectors.logger_connector.result"))
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")  # It is exact.
    _replace_ddp(part("strategies"))
    _follow_fits(clock, fits, logs, package.Trainer, part("loops.fit_loop")._FitLoop)
    _deal(clock, fits, part("trainer.connectors.data_connector"), part("trainer.connectors.checkpoint_connector"))
    _run_waves(clock, fits, logs, part("loops.training_epoch_loop")._TrainingEpochLoop)
    lightning_validation.adapt(clock, part("loops.evaluation_loop"), logs)


def require_adapted(trainer: Any, _: type) -> None:
    loop = "_TrainingEpochLoop"
    targets = "_DataConnector._prepare_dataloader", f"{loop}.on_run_start", f"{loop}.advance", "_build_kwargs"
    require_called("lightning", *targets)
    if trainer.lightning_module.automatic_optimization:
        require_called("lightning", "_make_closure")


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


def _follow_fits(clock: Clock, fits: Any, logs: Logs, trainer_class: Any, fit_loop: type) -> None:
    @around(trainer_class, "__init__")
    def _(start: Callable[..., None], trainer: Any, **options: Any) -> None:
        """By itself, Lightning takes one host, and one device if that is the CPU."""
        if "TORCHELASTIC_RUN_ID" in os.environ and options.get("devices", "auto") == "auto":
            ranks, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
            options |= {"devices": devices, "num_nodes": ranks // devices}
        start(trainer, **options)

    @around(trainer_class, "_run")
    def _(run: Callable[..., Any], trainer: Any, model: Any, ckpt_path: Any = None, **options: Any) -> Any:
        if trainer.state.fn == "fit":
            _require_all_ranks(trainer)
            logs.begin_fit()
            fits[trainer] = Fit(clock, trainer, ckpt_path, options.get("weights_only"), fits.get(trainer))
            if snapshots.current_job() is not None:
                with FitSnapshots(clock, trainer, fits[trainer], logs).following():
                    return run(trainer, model, ckpt_path, **options)
        return run(trainer, model, ckpt_path, **options)

    # Until the loop runs, the script sees its own accumulation, from which it may compute a learning rate.
    @around(fit_loop, "run")
    def _(run: Callable[[Any], None], loop: Any) -> None:
        trainer, size = loop.trainer, fits[loop.trainer].size()
        if size is None:
            return run(loop)
        with clock.run.in_a_trainer(size), patch.object(trainer, "accumulate_grad_batches", size.micro_batches):
            run(loop)

    def estimate(stock: Callable[[Any], float], trainer: Any) -> float:
        if trainer not in fits:
            return stock(trainer)
        # A script that steps its optimizers itself counts this rank's batches.
        size = fits[trainer].size()
        with patch.object(trainer, "accumulate_grad_batches", size.micro_batches if size else place_of(trainer)[1]):
            return stock(trainer)

    name = "estimated_stepping_batches"
    replace(trainer_class, name, property(wrapping(getattr(trainer_class, name).fget, estimate)))

    @around(fit_loop, "setup_data")
    def _(set_up: Callable[[Any], None], loop: Any) -> None:
        set_up(loop)
        if loop.trainer in fits:
            fits[loop.trainer].open_loaders()


def _require_all_ranks(trainer: Any) -> None:
    if trainer.world_size == 1 and (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise RuntimeError(
            f"isoshard: this script was started on {ranks} ranks, and Lightning runs each of them alone. Leave devices "
            "out of the Trainer's arguments, or give the number of ranks on each host."
        )


def _deal(clock: Clock, fits: Any, data_connector: Any, checkpoint_connector: Any) -> None:
    @around(data_connector._DataConnector, "_prepare_dataloader", is_checked=True)
    def _(prepare: Callable[..., Any], connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        trainer, own = connector.trainer, None
        if trainer.state.fn == "fit" and mode == "train":
            own = fits[trainer].deal(loader)
        elif trainer.state.fn == "fit":
            own = lightning_validation.prepare(clock, trainer, loader, place_of(trainer))
        return prepare(connector, loader, shuffle=shuffle, mode=mode) if own is None else own

    @around(checkpoint_connector._CheckpointConnector, "dump_checkpoint")
    def _(dump: Callable[..., dict[str, Any]], connector: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        fit = fits.get(connector.trainer)
        return dump(connector, *args, **kwargs) | (fit.saved() if fit else {})

    @around(checkpoint_connector._CheckpointConnector, "restore_loops")
    def _(restore: Callable[[Any], None], connector: Any) -> None:
        if connector.trainer.state.fn == "fit" and "loops" in connector._loaded_checkpoint:
            fits[connector.trainer].resume(connector._loaded_checkpoint)
        restore(connector)


class _Turn:
    """One turn of an epoch's loop. Lightning takes it for its fetcher."""

    _turn: Turn

    def __init__(self, clock: Clock, fit: Fit, logs: Logs, loop: Any, fetcher: Any) -> None:
        self._clock, self._fit, self._logs, self._loop, self._fetcher = clock, fit, logs, loop, fetcher
        self._is_automatic = loop.trainer.lightning_module.automatic_optimization
        self.micro_batch = ExitStack()  # From before the batch is moved to its device until its backward has ended.
        self.wave = range(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __next__(self) -> Any:
        loop, clock, progress = self._loop, self._clock, self._loop.batch_progress
        self.wave = self._fit.wave_at(progress.current.ready)
        # The counters then stand as before the wave's last batch, on every rank.
        if not loop._should_check_val_epoch():
            progress.increment_by(max(0, len(self.wave) - 1))
        while progress.current.ready < self.wave.stop - 1:
            progress.increment_by(1)
            if loop._should_check_val_fx(self._fetcher):  # The weights are the same all through a step.
                loop.on_advance_end(self._fetcher)
                if loop.done:
                    raise StopIteration
        self._fetcher.fetched += max(0, len(self.wave) - 1)
        batch = next(self._fetcher)
        self._turn = turn = self._fit.turn_in(self.wave)
        clock.findings.add(*[_UNEVEN_EPOCH] * (len(self.wave) < turn.ranks and not self._is_automatic))
        for name in self._logs.unjoined & lightning_validation.monitored_by(loop.trainer):
            cause = f"a schedule or a callback monitors '{name}', which each rank may compute from its own batches"
            clock.findings.add(Finding(cause, "Log a tensor in training_step, with on_epoch=True.", allow="monitor"))
        module, is_filler = loop.trainer.lightning_module, turn.is_filler
        self.micro_batch.enter_context(
            clock.dealt(module, turn) if self._is_automatic else clock.marked(is_filler=is_filler)
        )
        self.micro_batch.enter_context(self._logs.holding())
        return batch

    def build_kwargs(self, build: Callable[..., Any], kwargs: Any, batch: Any, _: int) -> Any:
        """A script that steps its optimizers itself counts this rank's batches, as in stock."""
        turn = self._turn
        first = self.wave.start - turn.number * turn.ranks
        index = first + turn.place if self._is_automatic else self.wave.start // turn.ranks
        return build(kwargs, batch, index)

    def optimize(self, run: Callable[..., Any], *args: Any) -> Any:
        with self.micro_batch:
            output = run(*args)
        self._logs.join(self._clock.run, self._loop._results, self.wave, turn=self._turn)
        return output

    def make_closure(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, _: int) -> Any:
        trainer = self._loop.trainer
        closure = make(kwargs, optimizer, self.wave.start)  # It clears the gradients at a step's first index.
        if not scaling.take_over(named_units(trainer.lightning_module), place_of(trainer)[1]):
            cause = "the model has a gradient divide factor of its own, or is wrapped on other ranks than Lightning's"
            self._clock.object_to(cause, "Leave the factor unset, and wrap on the data-parallel ranks.")

        def run(closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self.micro_batch, scaling.losses_are_divided():
                return closure(*args, **kwargs)

        closure.closure = wrapping(closure.closure, run)
        return closure

    def end_batch(self, hook: Callable[..., None], *args: Any) -> None:
        module = self._loop.trainer.lightning_module
        tensors = [*module.parameters(), *module.buffers()]
        before = [*map(version_of, tensors)]
        hook(*args)
        self._clock.findings.add(*[_CHANGES_IN_A_HOOK] * (before != [*map(version_of, tensors)]))


def _run_waves(clock: Clock, fits: Any, logs: Logs, epoch_loop: type) -> None:
    @around(epoch_loop, "on_run_start", is_checked=True)
    def _(start: Callable[..., None], loop: Any, fetcher: Any) -> None:
        fits[loop.trainer].begin_epoch(loop)
        batches = fetcher.combined_loader._iterator
        start(loop, fetcher)
        if fetcher.combined_loader._iterator is batches:  # It has the pass that it began when it set the data up.
            iter(fetcher).fetched += loop.batch_progress.current.ready

    @around(epoch_loop, "advance", is_checked=True)
    def _(advance: Callable[..., None], loop: Any, fetcher: Any) -> None:
        if type(fetcher).__name__ == "_DataLoaderIterDataFetcher":
            raise RuntimeError(
                "isoshard: training_step takes dataloader_iter, so nothing shows where its micro-batches begin. In "
                "reproducible mode, give it a batch."
            )
        turn, module = _Turn(clock, fits[loop.trainer], logs, loop, fetcher), loop.trainer.lightning_module
        methods: list[tuple[object, str, Callable[..., Any]]] = [
            (loop, "_build_kwargs", turn.build_kwargs),
            (loop.manual_optimization, "run", turn.optimize),
            (loop.automatic_optimization, "run", turn.optimize),
            (loop.automatic_optimization, "_make_closure", turn.make_closure),
        ]
        methods += [(module, "on_train_batch_end", turn.end_batch)] * is_overridden(module, "on_train_batch_end")
        with ExitStack() as settings, turn.micro_batch:
            for owner, name, replacement in methods:
                settings.enter_context(on_instance(owner, name, replacement))
            advance(loop, turn)
