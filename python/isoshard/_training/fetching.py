"""Seeds a dataset and its collator for each batch, in whichever process a `DataLoader` fetches it."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from .._torch.internals import Fetcher
from .._torch.patching import around
from . import own_generators
from .seeds import seeded

_GENERATORS = "_isoshard_generators"
_training_thread = threading.main_thread()


class SeededBatch(list[Any]):
    """What a batch sampler yields, with the seed to fetch it under. Without batching, it holds the one index."""

    def __init__(self, indices: Iterable[Any], seed: int, is_batched: bool = True) -> None:
        super().__init__(indices)
        self.seed, self.is_batched = seed, is_batched
        _watch()

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, since a spawned worker has not run `_watch`.
        return SeededBatch, (list(self), self.seed, self.is_batched)


def train_on_this_thread() -> None:
    global _training_thread
    _training_thread = threading.current_thread()


def is_beside_training() -> bool:
    """Whether this thread reads ahead for another, under whose feet it must not reseed the generators."""
    return threading.current_thread() is not _training_thread and get_worker_info() is None


@functools.cache
def _watch() -> None:
    around(Fetcher, "fetch")(_fetch)


def _fetch(fetch: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
    if not isinstance(index, SeededBatch):
        return fetch(fetcher, index)
    if not index:  # A loader that has ended beside a longer one.
        return None
    plain = list(index) if index.is_batched else index[0]
    if is_beside_training():
        return fetch(fetcher, plain)
    if _GENERATORS not in vars(fetcher):
        vars(fetcher)[_GENERATORS] = own_generators.generators_in(fetcher.collate_fn, fetcher.dataset)
    with seeded(index.seed, on_host_only=True), own_generators.seeded(vars(fetcher)[_GENERATORS], index.seed):
        return fetch(fetcher, plain)


class _Samples(Dataset[Any]):
    """Its indices are the samples themselves."""

    def __getitem__(self, sample: Any) -> Any:
        return sample


_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def collating_like(
    loader: DataLoader[Any],
    batches: Iterable[list[Any]],
    collate: Callable[[Any], Any] | None = None,
    dataset: Dataset[Any] | None = None,
) -> DataLoader[Any]:
    """With no dataset, `batches` has a stream's samples. Workers then only collate, so their number changes nothing."""
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    options["collate_fn"] = collate or loader.collate_fn
    return DataLoader(_Samples() if dataset is None else dataset, batch_sampler=batches, **options)
