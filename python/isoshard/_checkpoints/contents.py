"""What a save holds, and which rank writes each piece of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._wrap.runtime.model import group_holding
from .._wrap.runtime.ranks import Ranks
from . import buffers, fingerprints, names, optimizers, origin, parts, reduction_trees, signals, writing
from . import extra as extras
from .names import Models
from .regions import require_current_meshes
from .storage.locations import Location


@dataclass
class _Intent:
    """What a rank tells the others before anything is written."""

    path: str
    steps: int | None
    groups: parts.Groups
    shards: str | None
    plain: str  # A digest of the names of the values that are not sharded.


class Contents:
    def __init__(
        self,
        ranks: Ranks,
        modules: list[nn.Module],
        listed: list[Optimizer],
        extra: Any,
        name_of_place: Callable[[], str],
    ) -> None:
        """Collective. All ranks must name the same place."""
        self._ranks = ranks
        intents = ranks.each(lambda: self._prepare(name_of_place(), modules, listed, extra))
        if len(paths := {intent.path for intent in intents}) > 1:
            raise RuntimeError(f"isoshard: ranks are saving to different folders, {sorted(paths)}. Give all the same.")
        signals.require_same_step([intent.steps for intent in intents])
        parts.require_same_shards([intent.shards for intent in intents])
        own = intents[ranks.rank]
        self.shards = intents[0].shards
        self._writes_plain = all(intent.plain != own.plain for intent in intents[: ranks.rank])
        self.groups = parts.merged_groups([intent.groups for intent in intents])
        # Ranks with different groups, as a pipeline's stages have, must not give them one number.
        for section, digests in own.groups.items():
            by_digest = dict(zip(digests, self._state[section]["param_groups"], strict=True))
            self._state[section]["param_groups"] = [by_digest.get(digest, {}) for digest in self.groups[section]]

    def _prepare(self, path: str, modules: list[nn.Module], listed: list[Optimizer], extra: Any) -> _Intent:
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
        self.receipt = writing.Receipt(fingerprints.of(doubtful | shards, self._ranks.in_job[self._ranks.rank]))
        # The place tells empty groups apart.
        groups = {
            name: [names.digest(group["params"] or [str(place)]) for place, group in enumerate(section["param_groups"])]
            for name, section in sections.items()
        }
        shards_digest = names.digest(shards) if shards else None
        return _Intent(path, steps, groups, shards_digest, names.digest([*plain, repr(groups)]))

    def _may_clash(self, parameter: Tensor) -> bool:
        """A unit on all ranks has seen to it that they mean one thing by a name."""
        group = group_holding(parameter)
        is_on_all = self._ranks.count == (1 if group is None else group.engine.ranks)
        return not (is_on_all and self._ranks.are_whole_job)

    def cut(self, copies: writing.HostCopies | None) -> None:
        """Finds this rank's pieces. With `copies`, the model may change as soon as it returns."""
        self._pieces = writing.pieces_of(*_flattened(self._state), self._ranks.count, self._writes_plain)
        self._state = {}
        if copies is not None:
            copies.take(self._pieces)

    def write(self, file: Location) -> None:
        """Fills in the receipt. A rank with no pieces writes no file."""
        if self._pieces:
            writing.write(self._pieces, file, self.receipt)
        self._pieces = []


def whole_job(modules: list[nn.Module], purpose: str) -> Ranks:
    """A pipeline's stages must keep and resume the same steps."""
    ranks = Ranks.holding(nn.ModuleList(modules), purpose)
    return ranks if ranks.are_whole_job else Ranks(dist.group.WORLD)


def _flattened(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values by their keys in a checkpoint, and the paths that the keys stand for."""
    planner = dcp.DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(state)
    return planner.state_dict, planner.mappings
