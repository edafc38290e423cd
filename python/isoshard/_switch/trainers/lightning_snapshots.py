"""Snapshots of a Lightning fit. One is taken just before a step reads its first batch.

It holds Lightning's own checkpoint, which a recovery restores where Lightning would. The weights, the optimizers and
what Lightning does not save come last, after the hooks of the fit's start and the epoch's have run again.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from ..._checkpoints import snapshots
from ..._torch.patching import on_instance
from ..._torch.pytrees import map_tensors
from ..clock import Clock
from .attributes import Attributes, is_scripts_own
from .lightning_data import KEY, Fit
from .lightning_logs import Logs

_OWN = "the model's own"  # In the place of a tensor that the snapshot has anyway.
_UNRESUMABLE = {"LearningRateFinder", "BatchSizeFinder", "ModelPruning"}


def _kinds_of(callback: object) -> set[str]:
    return {kind.__name__ for kind in type(callback).__mro__}


class FitSnapshots:
    """Its methods get Lightning's own as their first argument."""

    _keeper: snapshots.Keeper
    _attributes: Attributes

    def __init__(self, clock: Clock, trainer: Any, fit: Fit, logs: Logs) -> None:
        self._clock, self._trainer, self._fit, self._logs = clock, trainer, fit, logs
        self._settings = ExitStack()
        self._is_recovering = False

    @contextmanager
    def following(self) -> Iterator[None]:
        trainer = self._trainer
        methods: list[tuple[object, str, Callable[..., Any]]] = [
            (trainer.strategy, "setup_environment", self._begin),
            (trainer._checkpoint_connector, "resume_start", self._read),
            (trainer.fit_loop, "on_run_start", self._start),
            (trainer.fit_loop.epoch_loop, "run", self._run_epoch),
            (trainer.fit_loop.epoch_loop, "advance", self._advance),
            (trainer, "save_checkpoint", self._save_checkpoint),
        ]
        with self._settings:
            for owner, name, replacement in methods:
                self._settings.enter_context(on_instance(owner, name, replacement))
            yield

    def _begin(self, start_ranks: Callable[[], None]) -> None:
        for name in (name for callback in self._trainer.callbacks for name in _kinds_of(callback) & _UNRESUMABLE):
            raise RuntimeError(f"isoshard: Lightning cannot resume {name}. Run that in a job without --snapshots.")
        start_ranks()
        keeper = snapshots.begin(self._trainer.default_root_dir)
        assert keeper is not None
        self._keeper = self._settings.enter_context(keeper)
        if keeper.found is None:
            self._fit.path = keeper.checkpoint or self._fit.path
            return
        self._is_recovering, self._fit.path = True, None
        for name in ("load_model_state_dict", "load_optimizer_state_dict"):
            self._settings.enter_context(on_instance(self._trainer.strategy, name, self._unless_recovering))

    def _unless_recovering(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._is_recovering:
            load(*args, **kwargs)

    def _read(self, read: Callable[..., None], _: Any, **options: Any) -> None:
        if not self._is_recovering:
            return read(self._fit.path, **options)
        module = self._trainer.lightning_module
        checkpoint, own = self._keeper.read_extra([module])["checkpoint"], module.state_dict()
        for part in filter(lambda value: isinstance(value, dict), checkpoint.values()):
            part.update({name: own[name] for name, value in part.items() if isinstance(value, str) and value == _OWN})
        # A logger starts a new folder at each launch, and there ModelCheckpoint would forget its best.
        for callback in self._trainer.checkpoint_callbacks:
            if folder := checkpoint["callbacks"].get(callback.state_key, {}).get("dirpath"):
                callback.dirpath = folder
        self._trainer._checkpoint_connector._loaded_checkpoint = checkpoint

    def _start(self, start: Callable[[], None]) -> None:
        start()
        trainer, module = self._trainer, self._trainer.lightning_module
        callbacks = [each for each in trainer.callbacks if is_scripts_own(type(each))]
        known = [trainer.model, *trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs)]
        self._attributes = Attributes(module, callbacks, [module, trainer.datamodule], known)
        if not self._is_recovering:
            self._keeper.start_at(trainer.global_step or None)

    def _run_epoch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if self._is_recovering:
            # Lightning leaves these out in the middle of an epoch. The script's may prepare the epoch's data, and
            # that of stochastic weight averaging makes its schedule.
            for callback in trainer.callbacks:
                if is_scripts_own(callback.on_train_epoch_start) or "StochasticWeightAveraging" in _kinds_of(callback):
                    callback.on_train_epoch_start(trainer, module)
            with patch.object(module, "_current_fx_name", "on_train_epoch_start"):
                module.on_train_epoch_start()
            extra = self._keeper.load([module], trainer.optimizers)
            for config, state in zip(trainer.lr_scheduler_configs, extra["checkpoint"]["lr_schedulers"], strict=True):
                config.scheduler.load_state_dict(state)
            self._attributes.restore(extra["attributes"])
            self._logs.restore(trainer.fit_loop.epoch_loop._results, extra["sums"], module.device)
            trainer.callback_metrics.update(map_tensors(lambda each: each.to(module.device), extra["metrics"]))
            # An epoch's first batch would reset those sums.
            trainer.should_stop, trainer._logger_connector._first_loop_iter = extra["flags"]
        run(fetcher)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if self._is_recovering:  # Nothing was left half done, so nothing is to be skipped or repeated.
            self._is_recovering = False
            for each in (trainer.fit_loop, loop, loop.val_loop):
                each._restarting = False
        if not self._clock.has_gradients:
            self._keeper.after_step(trainer.global_step, [trainer.lightning_module], trainer.optimizers, self._describe)
        advance(fetcher)

    def _save_checkpoint(
        self, save: Callable[..., None], filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        save(filepath, weights_only, *args, **kwargs)
        if not weights_only:
            self._keeper.note_checkpoint(str(filepath))

    def _describe(self) -> tuple[dict[str, Any], Any]:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        own = trainer.lightning_module.state_dict()
        with (
            patch.object(trainer.strategy, "lightning_module_state_dict", lambda: copy.copy(own)),
            patch.object(trainer.strategy, "optimizer_state", lambda _: {}),
        ):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        for key, part in checkpoint.items():
            if isinstance(part, dict) and (same := [name for name in own if part.get(name) is own[name]]):
                checkpoint[key] = part | dict.fromkeys(same, _OWN)
        # A checkpoint from before an epoch's first batch is taken for one of the epoch before.
        epoch = checkpoint[KEY]["epoch"] - (loop.batch_progress.current.ready == 0)
        checkpoint[KEY] |= {"epoch": epoch, "plateaus": []}
        extra = {"checkpoint": checkpoint, "attributes": self._attributes.saved()}
        extra["flags"] = trainer.should_stop, trainer._logger_connector._first_loop_iter
        extra |= {"sums": self._logs.saved(loop._results), "metrics": dict(trainer.callback_metrics)}
        return {}, extra
