"""Makes what a Lightning module logs in its micro-batches one rank's, since schedules and callbacks may follow it."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.patching import around
from ..dealing import Turn
from ..run import Run


class _Logged(NamedTuple):
    key: str
    value: Any
    place: int  # Its batch's, in the step.
    batch_size: int
    meta: Any  # Its options, in case another rank has never logged it.


class _Sum(NamedTuple):
    """A metric as it was, and the values that have come since."""

    total: float
    samples: Any
    values: list[_Logged]


class Logs:
    def __init__(self, result: Any) -> None:
        self._metric_class = result._ResultMetric
        self.is_alone = False  # Whether sync_dist is left out.
        self.unjoined: set[str] = set()  # The names of training's values that are each rank's own.
        self._is_holding = False
        self._held: list[_Logged] = []
        self._in_step: dict[str, _Sum] = {}
        around(result._ResultCollection, "log")(self._log)
        around(result._ResultCollection, "update_metrics")(self._update)

    def begin_fit(self) -> None:
        """An earlier fit may have ended in the middle of a micro-batch."""
        self.unjoined, self._held = set(), []

    @contextmanager
    def holding(self) -> Iterator[None]:
        before, self._is_holding = self._is_holding, True
        try:
            yield
        finally:
            self._is_holding = before

    def join(self, run: Run, results: Any, wave: range, is_shared: bool = True, turn: Turn | None = None) -> None:
        """Collective. Adds the wave's values in the order of their batches, and leaves fillers out."""
        place = 0 if turn is None else turn.place
        own, self._held = [each._replace(value=each.value.item(), place=place) for each in self._held], []
        if turn is not None and turn.number == 0:
            self._in_step = {}
        # A step that is dealt by branches runs its batches in another order, so its values are added up anew.
        sums = {} if turn is None or turn.by.deal(turn.count, turn.ranks).is_round_robin else self._in_step
        messages = run.share(pickle.dumps(own), "Lightning's logs") if is_shared else [pickle.dumps(own)]
        by_key = defaultdict(list)
        for logged in (each for message in messages[: len(wave)] for each in pickle.loads(message)):
            by_key[logged.key].append(logged)
        for key, values in by_key.items():
            if key not in results:
                results[key] = self._metric_class(values[0].meta, True)
            metric = results[key]
            before = sums.setdefault(key, _Sum(metric.value.item(), getattr(metric, "cumulated_batch_size", 0) + 0, []))
            before.values.extend(values)
            _add(metric, before.total, before.samples, sorted(before.values, key=lambda each: each.place))

    def saved(self, results: Any) -> list[Any]:
        """The epoch's sums so far, of the values that have been joined."""
        return [
            (key, metric.meta, metric.value.item(), int(getattr(metric, "cumulated_batch_size", 0)))
            for key, metric in results.items()
            if metric.is_tensor and not metric.has_reset and metric.meta.sync.fn is metric.meta.sync.no_op
        ]

    def restore(self, results: Any, saved: list[Any], device: torch.device) -> None:
        for key, meta, total, count in saved:
            results[key] = metric = self._metric_class(meta, True).to(device)
            metric.forward(metric.value.new_zeros(()), 1)
            metric.value = metric.value.new_tensor(total, dtype=torch.float64)
            if meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size.new_tensor(count)

    def _log(self, log: Callable[..., None], *args: Any, **options: Any) -> None:
        if self._is_holding or self.is_alone:
            options = {name: value for name, value in options.items() if not name.startswith("sync_dist")}
        log(*args, **options)

    def _update(self, update: Callable[..., None], results: Any, key: str, value: Any, batch_size: int) -> None:
        if self._is_holding and isinstance(value, Tensor):
            self._held.append(_Logged(key, value, 0, batch_size, results[key].meta))
        else:
            name = results[key].meta.name
            self.unjoined |= {name, f"{name}_step", f"{name}_epoch"} if results.training else set()
            update(results, key, value, batch_size)


def _add(metric: Any, total: float, count: Any, values: list[_Logged]) -> None:
    """In fp64 and one by one, so that a wave's size does not show. Lightning's own update is too slow for all ranks."""
    meta = metric.meta
    metric.forward(torch.tensor(values[-1].value, device=metric.value.device), values[-1].batch_size)
    metric.has_reset = False
    if not meta.on_epoch:
        return
    for each in values:
        if meta.is_mean_reduction or meta.is_sum_reduction:
            total += each.value * (each.batch_size if meta.is_mean_reduction else 1)
        else:
            total = (max if meta.is_max_reduction else min)(total, each.value)
    metric.value = metric.value.new_tensor(total, dtype=torch.float64)
    if meta.is_mean_reduction:
        metric.cumulated_batch_size = count + sum(each.batch_size for each in values)
