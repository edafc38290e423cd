"""TRL's trainers, which are subclasses of `transformers.Trainer`."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from math import isfinite
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from . import gathering

# What these gather is for a log, or is KTO's estimate, which one rank takes from its own micro-batch.
KNOWN_MODULES = tuple(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "kto", "reward"))
_GENERATING_FOR_ALL = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")
_RUNNING_TOTAL = "num_tokens"


def _inherits_from(trainer: object, modules: tuple[str, ...]) -> bool:
    return any(kind.__module__ in modules for kind in type(trainer).__mro__)


def require_supported(trainer: object, ranks: int) -> None:
    if ranks > 1 and _inherits_from(trainer, _GENERATING_FOR_ALL):
        raise RuntimeError(
            f"isoshard: {type(trainer).__name__} generates for all of a rank's micro-batches at once, and shuffles the "
            "results among them. So its samples, their padding and its loss's divisor depend on the number of ranks. "
            "Train on one rank, or leave out --reproducible."
        )


def leaving_no_metrics(trainer: Any) -> AbstractContextManager[object]:
    """For a filler."""
    if not _inherits_from(trainer, KNOWN_MODULES):
        return nullcontext()
    unused = {mode: defaultdict(list) for mode in trainer._metrics}  # type: ignore[var-annotated]
    return patch.multiple(trainer, _metrics=unused, _total_train_tokens=0)


def join_metrics(trainer: Any, mode: str) -> None:
    """Collective. Each rank has the values of its own micro-batches, and `log` is about to take their mean."""
    if not _inherits_from(trainer, KNOWN_MODULES):
        return
    metrics = trainer._metrics[mode]
    has_total = metrics.pop(_RUNNING_TOTAL, None) is not None
    # Fractions add exactly, so the mean does not depend on which rank had which value.
    own = {name: (sum(Fraction(v) if isfinite(v) else v for v in each), len(each)) for name, each in metrics.items()}
    everyone: list[Any] = [own | ({_RUNNING_TOTAL: (trainer._total_train_tokens, 0)} if has_total else {})]
    if gathering.place()[1] > 1:
        dist.all_gather_object(gathered := [None] * dist.get_world_size(), everyone[0])
        everyone = gathered[:: gathering.count_peers()]
    for name in dict.fromkeys(name for each in everyone for name in each):
        total, count = map(sum, zip(*(each[name] for each in everyone if name in each), strict=True))
        metrics[name] = [total if name == _RUNNING_TOTAL else float(total / count)]
