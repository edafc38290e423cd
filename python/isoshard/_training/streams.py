"""Reads a streaming dataset a step at a time, and remembers where it was."""

import copy
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .seeds import mix, seeded


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    steps_in_epoch: int = 0
    stream_state: Any = None  # The stream's own, if it has one that says all.


def steps_of(
    stream: Any, start: Position, batch_size: int, micro_batches: int, seed: int, drop_last: bool
) -> Iterator[tuple[list[list[Any]], Position]]:
    """For the rest of an epoch: each step's micro-batches of samples, and the position after it."""
    with seeded(mix(seed, start.epoch, "stream"), on_host_only=True):
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(start.epoch)
        if start.stream_state is not None:
            stream.load_state_dict(copy.deepcopy(start.stream_state))
        samples = iter(stream)
    per_step = batch_size * micro_batches
    for number in itertools.count(0 if start.stream_state is None else start.steps_in_epoch):
        with seeded(mix(seed, start.epoch, number, "stream"), on_host_only=True):
            read = list(itertools.islice(samples, per_step))
        is_short = len(read) < per_step
        if number >= start.steps_in_epoch and read and not (is_short and drop_last):
            batches = [read[first : first + batch_size] for first in range(0, len(read), batch_size)]
            yield (
                batches,
                Position(start.epoch + 1) if is_short else Position(start.epoch, number + 1, _state_of(stream)),
            )
        if is_short:
            return


def _state_of(stream: Any) -> Any:
    """`None` if it must be read again from its start. Hugging Face leaves a shuffle's buffer out of the state."""
    if not hasattr(stream, "state_dict") or not hasattr(stream, "load_state_dict"):
        return None
    inner = getattr(stream, "_ex_iterable", None)
    return None if inner is not None and _shuffles(inner) else copy.deepcopy(stream.state_dict())


def _shuffles(examples: Any) -> bool:
    sources = [*getattr(examples, "ex_iterables", ()), *filter(None, [getattr(examples, "ex_iterable", None)])]
    return "BufferShuffled" in type(examples).__name__ or any(map(_shuffles, sources))


def digest_of(sample: Any) -> str:
    """The same on two ranks if the sample is. What is not plain data is left out."""
    if isinstance(sample, Mapping | list | tuple):
        data = repr([digest_of(part) for part in (sample.values() if isinstance(sample, Mapping) else sample)])
    elif isinstance(sample, torch.Tensor | np.ndarray | np.generic):
        data = repr(sample.reshape(-1)[:1024].tolist()) if sample.dtype != object else ""
    else:
        data = repr(sample) if isinstance(sample, str | bytes | int | float) else ""
    return hashlib.sha256(data.encode()).hexdigest()[:16]
