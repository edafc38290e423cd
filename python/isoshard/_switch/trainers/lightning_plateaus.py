"""Lightning steps a plateau schedule after it has saved an epoch's checkpoint, and a resume would lose that step."""

from typing import Any

from ..findings import Finding, Findings

_LOST = Finding(
    "the checkpoint was saved within an epoch, and lacks a value of that epoch which a plateau schedule follows",
    "Resume from one that was saved at an epoch's end.",
    allow="monitor",
)


def _plateaus_of(trainer: Any) -> list[Any]:
    configs = trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    return [each for each in configs if each.reduce_on_plateau and each.interval == "epoch"]


class Plateaus:
    def __init__(self) -> None:
        self._positions: list[int] = []  # At the epoch's start.
        self._missed: list[float | None] = []

    def saved(self, trainer: Any) -> list[float | None] | None:
        """The value that each schedule is about to get, if any. None if a resume could not work them out."""
        loop, plateaus = trainer.fit_loop.epoch_loop, _plateaus_of(trainer)
        batches = loop.batch_progress.current
        if not plateaus or [each.scheduler.last_epoch for each in plateaus] != self._positions:
            return []
        if not loop._num_ready_batches_reached():
            averaged = {metric.meta.name for metric in loop._results.values() if metric.meta.on_epoch}
            return None if any(each.monitor.removesuffix("_epoch") in averaged for each in plateaus) else []
        epochs = trainer.fit_loop.epoch_progress.current
        if batches.completed < batches.processed:  # Its validation is still to come.
            return None
        number, metrics = epochs.started, trainer.callback_metrics
        values = [metrics.get(each.monitor) if number % each.frequency == 0 else None for each in plateaus]
        return [None if value is None else float(value) for value in values]

    def resume(self, missed: list[float | None] | None, findings: Findings) -> None:
        if missed is None:
            findings.require_allowed(_LOST)
        self._missed = missed or []

    def begin_epoch(self, trainer: Any) -> None:
        plateaus, missed, self._missed = _plateaus_of(trainer), self._missed, []
        for each, value in zip(plateaus, missed, strict=False):
            if value is not None:
                trainer.lightning_module.lr_scheduler_step(each.scheduler, value)
        self._positions = [each.scheduler.last_epoch for each in plateaus]
