"""`save`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.model import group_holding
from .._runtime.ranks import Ranks
from . import buffers, fingerprints, folder, names, optimizers, parts, reduction_trees, signals
from . import extra as extras
from .manifest import Checksum, Manifest
from .names import Models
from .writing import write


def save(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    extra: Any = None,
) -> None:
    """Writes a checkpoint folder, or replaces the checkpoint in it. Call it on every rank.

    Each rank writes its own shards. Whatever stops the save, the folder holds the old checkpoint or the new one,
    whole. `model` and `optimizer` may be lists. `extra` is any value that can be pickled, such as a step count.
    Rank 0's is kept, with every rank's shards of the DTensors in it.
    """
    modules, listed = names.modules_in(model), optimizers.listed(optimizer)
    with signals.doing("a save"):
        _Save(path, Ranks.holding(nn.ModuleList(modules), "a save"), modules, listed, extra).carry_out()


@dataclass
class _Intent:
    """What a rank tells the others before anything is written."""

    path: str
    steps: int | None
    groups: parts.Groups
    shards: str | None


class _Save:
    def __init__(
        self,
        path: str | os.PathLike[str],
        ranks: Ranks,
        modules: list[nn.Module],
        listed: list[torch.optim.Optimizer],
        extra: Any,
    ) -> None:
        self._ranks = ranks
        self._staging: folder.Staging | None = None
        intents = ranks.each(lambda: self._prepare(path, modules, listed, extra))
        if len(paths := {intent.path for intent in intents}) > 1:
            raise RuntimeError(f"isoshard: ranks are saving to different folders, {sorted(paths)}. Give all the same.")
        signals.require_same_step([intent.steps for intent in intents])
        parts.require_same_shards([intent.shards for intent in intents])
        self._shards = intents[0].shards
        self._groups = parts.merged_groups([intent.groups for intent in intents])
        # Ranks with different groups, as a pipeline's stages have, must not give them one number.
        for section, own in intents[ranks.rank].groups.items():
            by_digest = dict(zip(own, self._state[section]["param_groups"], strict=True))
            self._state[section]["param_groups"] = [by_digest.get(digest, {}) for digest in self._groups[section]]

    def _prepare(
        self, path: str | os.PathLike[str], modules: list[nn.Module], listed: list[torch.optim.Optimizer], extra: Any
    ) -> _Intent:
        self._target = folder.local_path(path)
        steps = signals.steps_if_in_handler()
        models = Models(modules)
        sections, shards = optimizers.sections_of(models, listed), extras.shards_in(extra)
        self._state: dict[str, Any] = models.by_section() | sections
        self._state[buffers.SECTION] = buffers.to_save(models)
        self._state[reduction_trees.SECTION] = reduction_trees.to_save(models)
        self._state[extras.SHARDS] = {str(number): shard.detach() for number, shard in enumerate(shards.values())}
        if extra is not None and self._ranks.rank == 0:
            self._state[extras.PICKLE] = extras.pickled(extra, shards, models)
        if hasattr(config := getattr(modules[0], "config", None), "to_json_string"):
            self._state["transformers_config"] = config.to_json_string()  # type: ignore[union-attr]

        doubtful = {name: parameter for name, parameter in models.parameters.items() if self._may_clash(parameter)}
        self._fingerprints = fingerprints.of(doubtful | shards, self._ranks.in_job[self._ranks.rank])
        # The place tells empty groups apart.
        groups = {
            name: [names.digest(group["params"] or [str(place)]) for place, group in enumerate(section["param_groups"])]
            for name, section in sections.items()
        }
        return _Intent(os.path.abspath(self._target), steps, groups, names.digest(shards) if shards else None)

    def _may_clash(self, parameter: Tensor) -> bool:
        """A unit on all ranks has seen to it that they mean one thing by a name."""
        group = group_holding(parameter)
        is_on_all = self._ranks.count == (1 if group is None else group.engine.ranks)
        return not (is_on_all and self._ranks.are_whole_job)

    def carry_out(self) -> None:
        ranks, target = self._ranks, self._target
        try:
            staging, save_name = ranks.first(self._begin)
            ranks.each(lambda: _require_shared(staging))
            written = write(self._state, self._fingerprints, staging, ranks)
            shares = ranks.each(lambda: _flush_and_hash(folder.data_files_in(staging, f"__{ranks.rank}_*")))

            def seal() -> None:
                assert written is not None
                index, known = written
                if not ranks.are_whole_job:
                    label = parts.Label(
                        save=save_name, ranks=ranks.in_job, groups=self._groups, shards=self._shards, fingerprints=known
                    )
                    parts.attach(index, label)
                folder.seal(staging, index, {name: share[name] for share in shares for name in share})
                if ranks.are_whole_job:
                    with folder.turn(target):
                        folder.commit(target, staging)

            ranks.first(seal)
            if not ranks.are_whole_job:
                parts.commit(target, staging, save_name, ranks)
        except RuntimeError as error:
            failure = f"The save to {target} failed. A checkpoint that was there still loads."
            raise RuntimeError(f"{error}\n{failure}") from error
        finally:
            if self._staging is not None:
                self._staging.discard()

    def _begin(self) -> tuple[Path, str]:
        name = "whole" if self._ranks.are_whole_job else parts.name_of_next_save(os.path.realpath(self._target))
        self._staging = folder.Staging(self._target, name)
        return self._staging.path.absolute(), name


def _require_shared(staging: Path) -> None:
    if not staging.is_dir():
        raise RuntimeError(
            f"{staging.parent} is not the folder that rank 0 sees. Save to storage that all ranks share."
        )


def _flush_and_hash(files: list[Path]) -> Manifest:
    for file in files:
        folder.flush(file)
    return {file.name: Checksum.of(file) for file in files}
