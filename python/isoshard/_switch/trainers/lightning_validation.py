"""Lightning's validation during a fit. Whatever follows its results gets one rank's."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from ..._torch.patching import around
from ..._training import seeds
from .. import dealing, loaders
from ..clock import Clock
from .lightning_logs import Logs

_COLLECTING_HOOKS = ("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end")


def is_overridden(owner: object, hook: str) -> bool:
    """By the script, and not by Lightning."""
    package = getattr(getattr(owner, hook), "__module__", "").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning")


def _metrics_of(trainer: Any) -> list[Any]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return [module for module in trainer.lightning_module.modules() if isinstance(module, kind)]


def _collects_results(trainer: Any) -> bool:
    """Whether the script keeps anything of its batches but what it logs."""
    hooks = [(trainer.lightning_module, hook) for hook in _COLLECTING_HOOKS]
    hooks += [(callback, "on_validation_batch_end") for callback in trainer.callbacks]
    return any(is_overridden(*each) for each in hooks) or bool(_metrics_of(trainer))


def monitored_by(trainer: Any) -> set[str]:
    return {getattr(each, "monitor", None) or "" for each in [*trainer.lr_scheduler_configs, *trainer.callbacks]} - {""}


def _is_followed(trainer: Any) -> bool:
    """Under manual optimization, a script gives a plateau schedule its value itself."""
    schedulers = (type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs)
    return bool(monitored_by(trainer)) or any("Plateau" in name for name in schedulers)


def prepare(clock: Clock, trainer: Any, loader: Any, place: tuple[int, int]) -> Any:
    """Returns None to leave it to Lightning. What a script collects itself cannot be joined, so each rank runs all."""
    if (collects := _collects_results(trainer)) and not _is_followed(trainer):
        return None
    own = dealing.with_batch_sampler(loader)
    dealing.deal(own, clock.run, *((0, 1) if collects else place)).counts_waves = False
    vars(own)[loaders.ANNOUNCED] = place
    return own


def _dealers_of(loop: Any) -> list[Any]:
    return dealing.dealers_of(() if loop._combined_loader is None else loop._combined_loader.flattened)


def adapt(clock: Clock, evaluation_loop: Any, logs: Logs) -> None:
    kind = evaluation_loop._EvaluationLoop

    @around(kind, "run")
    def _(run: Callable[[Any], Any], loop: Any) -> Any:
        loop.setup_data()
        with ExitStack() as settings:
            if dealers := _dealers_of(loop):
                seed, module = clock.settle_seed(), loop.trainer.lightning_module
                for number, (dealer, limit) in enumerate(zip(dealers, loop.max_batches, strict=True)):
                    dealer.seed = seeds.derive("validation", seed, clock.run.step, number)
                    dealer.limit = None if limit == float("inf") else limit
                # It is set up, and a second call could load the data again.
                settings.enter_context(patch.object(loop, "setup_data", lambda: None))
                settings.enter_context(patch.object(logs, "is_alone", True))
                settings.enter_context(patch.object(module.trainer.strategy, "all_gather", _gather_alone))
                for metric in _metrics_of(loop.trainer):
                    settings.enter_context(patch.object(metric, "distributed_available_fn", lambda: False))
            return run(loop)

    @around(kind, "_evaluation_step")
    def _(step: Callable[..., None], loop: Any, batch: Any, index: int, number: int, batches: Any) -> None:
        if not (dealers := _dealers_of(loop)) or batches is not None:
            return step(loop, batch, index, number, batches)
        dealer, fetcher = dealers[number], loop._data_fetcher
        wave = dealer.wave(index)
        fetcher.fetched += len(wave) - 1
        fetcher.done |= fetcher.length is not None and fetcher.fetched >= fetcher.length
        loop.batch_progress.increment_by(len(wave) - 1, fetcher.done)
        with logs.holding(), seeds.seeded(seeds.derive("evaluation", dealer.seed, dealer.own_place(wave))):
            step(loop, batch, dealer.own_place(wave), number, None)
        logs.join(clock.run, loop._results, wave, is_shared=dealer.num_processes > 1)


def _gather_alone(tensor: Any, **_: object) -> Any:
    return tensor.unsqueeze(0)
