"""Follows every `DataLoader`: seeds each batch by its samples, and notes samplers that depend on the rank count."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from .._torch.internals import NEXT_INDEX, NEXT_PASS, LoaderIterator
from .._torch.patching import around, require_called
from .._training.fetching import SeededBatch, is_beside_training
from .._training.seeds import derive
from .._training.streams import digest_of
from .clock import Clock

_USE_OURS = "Use isoshard.MicroBatchSampler."
_PASS = "_isoshard_pass"

# The passes that have been made over each loader, by its sampler's epoch.
_passes: "weakref.WeakKeyDictionary[DataLoader[Any], Counter[object]]" = weakref.WeakKeyDictionary()


@dataclass
class _Pass:
    seed: int
    is_batched: bool
    is_stream: bool
    findings: dict[tuple[str, str], bool]


def watch(clock: Clock) -> None:
    def begin(start: Callable[..., None], iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        is_new = _PASS not in vars(iterator)
        if is_new:
            weakref.finalize(iterator, clock.forget_batch).atexit = False
        # With workers, torch resets an iterator that it has only just made.
        if is_new or not kwargs.get("first_iter", args[:1] == (True,)):
            vars(iterator)[_PASS] = _pass_over(loader, clock)
        with clock.sampling():
            start(iterator, loader, *args, **kwargs)

    around(LoaderIterator, "__init__")(begin)
    around(LoaderIterator, NEXT_PASS)(begin)

    @around(LoaderIterator, NEXT_INDEX, is_checked=True)
    def _(next_index: Callable[[Any], Any], iterator: Any) -> Any:
        with clock.sampling():
            index, own = next_index(iterator), vars(iterator).get(_PASS)
        if own is None or own.is_stream or isinstance(index, SeededBatch):
            return index
        indices = list(index) if own.is_batched else [index]
        return SeededBatch(indices, derive("samples", own.seed, *map(_number_of, indices)), own.is_batched)

    @around(LoaderIterator, "__next__")
    def _(next_batch: Callable[[Any], Any], iterator: Any) -> Any:
        try:
            batch = next_batch(iterator)
        except StopIteration:
            clock.forget_batch()
            raise
        if type(iterator).__module__ == LoaderIterator.__module__ and _PASS in vars(iterator):
            require_called("torch", f"{LoaderIterator.__name__}.{NEXT_INDEX}")
        if own := vars(iterator).get(_PASS):
            clock.note_batch(own.findings)
        return batch


def _number_of(index: Any) -> int:
    """A sampler may give any key that its dataset takes."""
    return int(index) if isinstance(index, Integral) else int(digest_of(index), 16)


def _pass_over(loader: DataLoader[Any], clock: Clock) -> _Pass:
    epochs = [sampler.epoch for sampler in _samplers_in(loader) if isinstance(sampler, DistributedSampler)]
    passes = _passes.setdefault(loader, Counter())
    # The sampler's epoch is the same after a resume in the middle of one, and the step is not.
    when = ("epoch", epochs[0]) if epochs else ("step", clock.run.step)
    passes[when] += 1
    seed = derive(when[0], clock.run.settled_seed, when[1], passes[when])
    is_stream = isinstance(loader.dataset, IterableDataset)
    return _Pass(seed, loader.batch_sampler is not None, is_stream, dict(_findings_about(loader, clock.run.ranks)))


def _samplers_in(loader: DataLoader[Any]) -> list[Any]:
    """Outermost first."""
    samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(samplers[-1], "batch_sampler", getattr(samplers[-1], "sampler", None))) is not None:
        if any(inner is known for known in samplers):
            break
        samplers.append(inner)
    return samplers


def _findings_about(loader: DataLoader[Any], ranks: int) -> Iterator[tuple[tuple[str, str], bool]]:
    samplers, dataset = _samplers_in(loader), loader.dataset
    batch_size = next(filter(None, (getattr(sampler, "batch_size", None) for sampler in samplers)), 1)
    for sampler in samplers:
        if not isinstance(sampler, DistributedSampler):
            continue
        if batch_size > 1:
            yield (
                ("DistributedSampler puts other samples together in a micro-batch on another rank count", _USE_OURS),
                True,
            )
        elif (count := len(sampler.dataset)) % sampler.num_replicas:  # type: ignore[arg-type]
            verb = "drops" if sampler.drop_last else "repeats"
            yield (
                (
                    f"DistributedSampler {verb} some of the {count} samples, since the ranks do not divide them",
                    _USE_OURS,
                ),
                True,
            )
    is_strided = (
        isinstance(dataset, Subset) and isinstance(dataset.indices, range) and dataset.indices.step == ranks > 1
    )
    if is_strided and batch_size > 1:
        yield ("each rank batches its own subset of the samples, which changes with the rank count", _USE_OURS), True
    if is_beside_training() and loader.num_workers == 0:
        cause = (
            "a second thread reads the loader, so a dataset or collator that draws random numbers races with the model"
        )
        yield (cause, "Give the loader workers, or read it on the training thread."), False
    if isinstance(dataset, IterableDataset):
        # A stream that yields whole batches may have been dealt rightly.
        yield (
            ("the data is a stream, whose micro-batches can change with the ranks or workers", _USE_OURS),
            batch_size > 1,
        )
