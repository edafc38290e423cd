"""Snapshots of `transformers.Trainer`. One is taken, and loaded, just before a step reads its batches.

By then the last step's evaluation and callbacks have run, and those of an epoch's end and start.
"""

import dataclasses
import inspect
import json
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from ..._checkpoints import names, snapshots
from ..._checkpoints.contents import whole_job
from ..._torch.patching import around, on_instance
from .attributes import Attributes, is_scripts_own

# What Trainer has added up for its next log, and for its last.
_TOTALS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen"


class TrainerSnapshots:
    """One call of `train`. Its methods get the trainer's own as their first argument."""

    def __init__(self, keeper: snapshots.Keeper, trainer: Any, module: Any) -> None:
        self._keeper, self._trainer, self._exportable = keeper, trainer, module.ExportableState
        self._place = keeper.found.place if keeper.found else {}
        self._attributes: Attributes | None = None
        self._epoch = self._step_before_epoch = 0
        self._start, self._seconds_before = time.time(), self._place.get("seconds", 0.0)

    def follow(self, settings: ExitStack) -> None:
        trainer = self._trainer
        methods: dict[str, Callable[..., Any]] = {
            "_init_training_state": self._start_state,
            "_run_epoch": self._run_epoch,
            "get_batch_samples": self._before_step,
            "_save_checkpoint": self._save_checkpoint,
            "_finalize_training": self._finish,
        }
        for name, replacement in methods.items():
            settings.enter_context(on_instance(trainer, name, replacement))
        settings.enter_context(on_instance(trainer.callback_handler, "on_train_begin", self._on_train_begin))
        for name in ("eval_on_start", "ignore_data_skip") if self._place else ():
            settings.enter_context(patch.object(trainer.args, name, False))

    def _start_state(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, place = self._trainer, start(*args, **kwargs)
        if not self._place:
            return place
        new, trainer.state = trainer.state, type(trainer.state)(**self._place["state"])
        trainer.state.stateful_callbacks = new.stateful_callbacks
        trainer.state.init_training_references(trainer, new.max_steps, new.num_train_epochs, None)
        return self._place["epoch"], self._place["steps_in_epoch"] * trainer.args.gradient_accumulation_steps

    def _on_train_begin(self, on_train_begin: Callable[..., Any], *args: Any) -> Any:
        control, trainer = on_train_begin(*args), self._trainer
        callbacks = trainer.callback_handler.callbacks
        followed = [each for each in callbacks if is_scripts_own(type(each)) or isinstance(each, self._exportable)]
        known = trainer.model_wrapped, trainer.optimizer, trainer.optimizer.optimizer, trainer.lr_scheduler
        self._attributes = Attributes(names.unwrapped(trainer.model), followed, [trainer], known)
        if not self._place:
            self._keeper.start_at(trainer.state.global_step or None)
        return control

    def _run_epoch(self, run: Callable[..., None], **options: Any) -> None:
        trainer, self._epoch = self._trainer, options["epoch"]
        batches = options["steps_trained_in_current_epoch"] * (self._epoch == options["epochs_trained"])
        self._step_before_epoch = trainer.state.global_step - batches // trainer.args.gradient_accumulation_steps
        if self._place and self._epoch == options["epochs_trained"]:
            assert self._attributes is not None
            extra = self._keeper.load(names.modules_in(trainer.model), [trainer.optimizer])
            for name, part in self._parts().items():
                part.load_state_dict(extra[name])
            self._attributes.restore(extra["attributes"])
            self._restore_totals(extra["totals"], extra["by_rank"])
            options["resume_from_checkpoint"] = os.devnull  # It then skips the batches, and finds nothing to load.
        run(**options | {"start_time": options["start_time"] - self._seconds_before})

    def _restore_totals(self, totals: dict[str, Any], by_rank: list[tuple[float, float]]) -> None:
        """It logs the mean of the ranks' losses, and the sum of their operations."""
        trainer, ranks = self._trainer, whole_job(names.modules_in(self._trainer.model), "a recovery")
        losses, operations = zip(*by_rank, strict=True)
        trainer._tr_loss.fill_(losses[ranks.rank] if len(losses) == ranks.count else statistics.fmean(losses))
        vars(trainer).update(totals, current_flos=sum(operations) * (ranks.rank == 0))

    def _finish(self, finish: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        return finish(trial, samples, start_time - self._seconds_before)

    def _before_step(self, get_batches: Callable[..., Any], *args: Any) -> Any:
        trainer = self._trainer
        modules, optimizers = names.modules_in(trainer.model), [trainer.optimizer]
        self._keeper.after_step(trainer.state.global_step, modules, optimizers, self._describe)
        return get_batches(*args)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        save(*args, **kwargs)
        if not trainer.args.save_only_model:
            self._keeper.note_checkpoint(f"{trainer.args.output_dir}/checkpoint-{trainer.state.global_step}")

    def _describe(self) -> tuple[dict[str, Any], Any]:
        assert self._attributes is not None
        trainer, state = self._trainer, self._trainer.state
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        place = {"epoch": self._epoch, "steps_in_epoch": state.global_step - self._step_before_epoch}
        # A script that never saves may log tensors and arrays.
        plain = json.loads(json.dumps(fields, default=lambda value: getattr(value, "tolist", value.__repr__)()))
        extra = {name: part.state_dict() for name, part in self._parts().items()}
        own = trainer._tr_loss.item(), trainer.current_flos
        extra["by_rank"] = whole_job(names.modules_in(trainer.model), "a snapshot").each(lambda: own)
        extra["totals"] = {name: getattr(trainer, name) for name in _TOTALS}
        seconds = self._seconds_before + time.time() - self._start
        return place | {"state": plain, "seconds": seconds}, extra | {"attributes": self._attributes.saved()}

    def _parts(self) -> dict[str, Any]:
        parts = {"schedule": self._trainer.lr_scheduler, "scaler": getattr(self._trainer.accelerator, "scaler", None)}
        return {name: part for name, part in parts.items() if part is not None}


def adapt(module: Any) -> dict[Any, TrainerSnapshots]:
    """Gives those of the trainers that are training."""
    training: dict[Any, TrainerSnapshots] = {}

    @around(module.Trainer, "train")
    def _(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (keeper := snapshots.begin(trainer.args.output_dir)) is None:
            return train(trainer, *args, **kwargs)
        call = inspect.signature(train).bind(trainer, *args, **kwargs)
        if call.arguments.get("trial") is not None:
            raise RuntimeError(
                "isoshard: --snapshots cannot resume a search for hyperparameters. Run that without them."
            )
        own = call.arguments.get("resume_from_checkpoint")
        call.arguments["resume_from_checkpoint"] = None if keeper.found else keeper.checkpoint or own
        with keeper, patch.dict(training, {trainer: TrainerSnapshots(keeper, trainer, module)}):
            return train(*call.args, **call.kwargs)

    return training
