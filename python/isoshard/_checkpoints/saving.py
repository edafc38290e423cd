"""`save`, and a save that ends in the background."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .. import _C
from .._torch.internals import before_threads_end
from .._wrap.runtime.ranks import Ranks, start_task
from . import fingerprints, names, optimizers, parts, receipts, signals, writing
from .contents import Contents
from .storage import home, home_at
from .storage.locations import AnyPath, Location, full_name, once_visible


def save(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    extra: Any = None,
) -> None:
    """Writes a checkpoint to a folder or a URL, or replaces the one that is there. Call it on every rank.

    Each rank writes its own shards. Whatever stops the save, the folder holds the old checkpoint or the new one,
    whole. `model` and `optimizer` may be lists. `extra` is any value that can be pickled, such as a step count.
    Rank 0's is kept, with every rank's shards of the DTensors in it.
    """
    modules, listed = names.modules_in(model), optimizers.listed(optimizer)
    with signals.doing("a save"):
        Save(path, Ranks.holding(nn.ModuleList(modules), "a save"), modules, listed, extra, run=None).carry_out()


class Save:
    """The constructor, `begin` and `carry_out` are collective. `write` and `commit` use the storage alone."""

    def __init__(
        self,
        path: AnyPath,
        ranks: Ranks,
        modules: list[nn.Module],
        listed: list[Optimizer],
        extra: Any,
        run: str | None,
    ) -> None:
        self._ranks, self._run = ranks, run
        self._is_whole_job = ranks.are_whole_job  # The process group may be gone before the save ends.
        self._staging = ""  # The staging folder's name, from `begin` until `discard`.
        self.is_abandoned = threading.Event()

        def find_home() -> str:
            self._home = home_at(path)
            return full_name(self._home.path)

        self._contents = Contents(ranks, modules, listed, extra, find_home)

    def carry_out(self) -> None:
        try:
            with self.explaining():
                self.begin()
                self._ranks.each(self.write)
                self._ranks.first(self.commit)
                if not self._is_whole_job:
                    parts.commit(self._home, self._staging, self._name, self._ranks)
        finally:
            self.discard()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            failure = f"The save to {self._home.path} failed. A checkpoint that was there still loads."
            raise RuntimeError(f"{error}\n{failure}") from error

    def begin(self, copies: writing.HostCopies | None = None) -> None:
        """With `copies`, the model may change as soon as it returns."""

        def begin_own() -> tuple[str, str]:
            self._contents.cut(copies)
            if self._ranks.rank:
                return "", ""
            name = (self._run or "whole") if self._is_whole_job else parts.name_of_next_save(self._home)
            self._home.require_replaceable()
            self._staging = home.new_staging_name(name)
            self._home.stage(self._staging)
            return name, self._staging

        self._name, self._staging = self._ranks.each(begin_own)[0]

    def write(self) -> None:
        rank, staging = self._ranks.rank, self._home.path / self._staging
        try:
            if rank:
                once_visible(staging, lambda: _require_shared(staging), self.is_abandoned.is_set)
            file = self._home.folder_for_data(self._staging) / home.data_file_name(self._staging, rank)
            self._contents.write(file)
            if rank:
                receipts.send(staging, rank, self._contents.receipt)
        except Exception as error:
            with suppress(Exception):  # Rank 0 then hears of the failure in the next round between ranks.
                receipts.send(staging, rank, f"{error} (seen on rank {rank})")
            raise

    def commit(self) -> None:
        """On rank 0. A slice of the job only seals its part."""
        staging = self._home.path / self._staging
        written = [self._contents.receipt, *receipts.collect(staging, self._ranks.count, self.is_abandoned)]
        known = fingerprints.merged(receipt.fingerprints for receipt in written)
        index, data_files = receipts.index_of(written)
        if self._is_whole_job:
            with self._home.turn():
                self._home.commit(self._staging, index, data_files, self._run)
        else:
            groups, shards = self._contents.groups, self._contents.shards
            label = parts.Label(
                save=self._name, ranks=self._ranks.in_job, groups=groups, shards=shards, fingerprints=known
            )
            setattr(index, parts.LABEL, label)
            home.describe(staging, index, data_files)

    def discard(self) -> None:
        """Removes what this save has staged. The committed checkpoint stays."""
        if self._ranks.rank == 0 and self._staging:
            staging, self._staging = self._staging, ""
            self._home.discard(staging)


def _require_shared(staging: Location) -> None:
    try:
        (staging / home.LOCK).read_bytes()
    except FileNotFoundError:
        raise RuntimeError(
            f"{staging.parent} is not the folder that rank 0 sees. Save to storage that all ranks share."
        ) from None


class BackgroundSave:
    """Lets a save end on a thread of its own, which uses the storage and nothing else."""

    def __init__(self, save: Save, ranks: Ranks, after_commit: Callable[[], None]) -> None:
        """`save` has begun. `after_commit` runs on rank 0."""

        def write_and_commit() -> None:
            save.write()
            if ranks.rank == 0:
                save.commit()
                save.discard()
                after_commit()

        self._save, self._ranks, self.process = save, ranks, os.getpid()
        self.task = start_task(write_and_commit)
        _unfinished.append(self)

    def finish(self, is_alone: bool = False) -> None:
        """Collective, unless `is_alone` or the process group is gone."""
        ranks = Ranks() if is_alone or self._ranks.have_parted else self._ranks
        try:
            with self._save.explaining():
                ranks.wait_for(self.task)
        except RuntimeError:
            self._save.is_abandoned.set()
            wait([self.task])
            _unfinished.remove(self)
            self._save.discard()
            raise
        _unfinished.remove(self)


_unfinished: list[BackgroundSave] = []


@before_threads_end
def _finish_at_exit() -> None:
    """The other ranks may be gone, so each reports its own failure. Rank 0's covers them all."""
    for save in [save for save in _unfinished if save.process == os.getpid()]:
        try:
            save.finish(is_alone=True)
        except RuntimeError as error:
            print(error, file=sys.stderr, flush=True)
            _C.fail_at_exit()
