"""`save`, and a save that ends in the background."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .. import _C
from .._torch.internals import before_threads_end
from .._wrap.runtime.model import group_holding
from .._wrap.runtime.ranks import Ranks, start_task
from . import buffers, fingerprints, names, optimizers, origin, parts, receipts, reduction_trees, signals, writing
from . import extra as extras
from .names import Models
from .regions import require_current_meshes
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


@dataclass
class _Intent:
    """What a rank tells the others before anything is written."""

    path: str
    steps: int | None
    groups: parts.Groups
    shards: str | None
    plain: str  # A digest of the names of the values that are not sharded.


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
        intents = ranks.each(lambda: self._prepare(path, modules, listed, extra))
        if len(paths := {intent.path for intent in intents}) > 1:
            raise RuntimeError(f"isoshard: ranks are saving to different folders, {sorted(paths)}. Give all the same.")
        signals.require_same_step([intent.steps for intent in intents])
        parts.require_same_shards([intent.shards for intent in intents])
        own = intents[ranks.rank]
        self._shards = intents[0].shards
        self._writes_plain = all(intent.plain != own.plain for intent in intents[: ranks.rank])
        self._groups = parts.merged_groups([intent.groups for intent in intents])
        # Ranks with different groups, as a pipeline's stages have, must not give them one number.
        for section, digests in own.groups.items():
            by_digest = dict(zip(digests, self._state[section]["param_groups"], strict=True))
            self._state[section]["param_groups"] = [by_digest.get(digest, {}) for digest in self._groups[section]]

    def _prepare(self, path: AnyPath, modules: list[nn.Module], listed: list[Optimizer], extra: Any) -> _Intent:
        self._home = home_at(path)
        steps = signals.steps_if_in_handler()
        models = Models(modules)
        models.require_filled()
        sections, shards = optimizers.sections_of(models, listed), extras.shards_in(extra)
        require_current_meshes(shards)
        self._state: dict[str, Any] = models.by_section() | sections
        self._state[buffers.SECTION] = buffers.to_save(models)
        self._state[reduction_trees.SECTION] = reduction_trees.to_save(models)
        self._state[extras.SHARDS] = {str(number): shard.detach() for number, shard in enumerate(shards.values())}
        plain = [key for key, value in _flattened(self._state)[0].items() if not isinstance(value, DTensor)]
        if self._ranks.rank == 0:
            self._state |= origin.to_save(modules[0])
            if extra is not None:
                self._state[extras.PICKLE] = extras.pickled(extra, shards, models)

        doubtful = {name: parameter for name, parameter in models.parameters.items() if self._may_clash(parameter)}
        self._receipt = writing.Receipt(fingerprints.of(doubtful | shards, self._ranks.in_job[self._ranks.rank]))
        # The place tells empty groups apart.
        groups = {
            name: [names.digest(group["params"] or [str(place)]) for place, group in enumerate(section["param_groups"])]
            for name, section in sections.items()
        }
        shards_digest = names.digest(shards) if shards else None
        return _Intent(full_name(self._home.path), steps, groups, shards_digest, names.digest([*plain, repr(groups)]))

    def _may_clash(self, parameter: Tensor) -> bool:
        """A unit on all ranks has seen to it that they mean one thing by a name."""
        group = group_holding(parameter)
        is_on_all = self._ranks.count == (1 if group is None else group.engine.ranks)
        return not (is_on_all and self._is_whole_job)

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

    def begin(self, snapshots: writing.Snapshots | None = None) -> None:
        """With `snapshots`, the model may change as soon as it returns."""

        def begin_own() -> tuple[str, str]:
            self._pieces = writing.pieces_of(*_flattened(self._state), self._ranks.count, self._writes_plain)
            self._state = {}
            if snapshots is not None:
                snapshots.take(self._pieces)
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
            if self._pieces:
                writing.write(self._pieces, file, self._receipt)
            self._pieces = []
            if rank:
                receipts.send(staging, rank, self._receipt)
        except Exception as error:
            with suppress(Exception):  # Rank 0 then hears of the failure in the next round between ranks.
                receipts.send(staging, rank, f"{error} (seen on rank {rank})")
            raise

    def commit(self) -> None:
        """On rank 0. A slice of the job only seals its part."""
        staging = self._home.path / self._staging
        written = [self._receipt, *receipts.collect(staging, self._ranks.count, self.is_abandoned)]
        known = fingerprints.merged(receipt.fingerprints for receipt in written)
        index, data_files = receipts.index_of(written)
        if self._is_whole_job:
            with self._home.turn():
                self._home.commit(self._staging, index, data_files, self._run)
        else:
            label = parts.Label(
                save=self._name, ranks=self._ranks.in_job, groups=self._groups, shards=self._shards, fingerprints=known
            )
            setattr(index, parts.LABEL, label)
            home.describe(staging, index, data_files)

    def discard(self) -> None:
        """Removes what this save has staged. The committed checkpoint stays."""
        if self._ranks.rank == 0 and self._staging:
            staging, self._staging = self._staging, ""
            self._home.discard(staging)


def _flattened(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values by their keys in a checkpoint, and the paths that the keys stand for."""
    planner = dcp.DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(state)
    return planner.state_dict, planner.mappings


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
