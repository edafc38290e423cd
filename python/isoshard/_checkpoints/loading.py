"""`load`."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch.internals import local_of
from .._wrap.parameters.slots import plain_name
from .._wrap.runtime.model import unit_holding
from .._wrap.runtime.ranks import Ranks
from .._wrap.runtime.reduction_tree import declare
from . import buffers, extra, names, optimizers, reduction_trees, runs, signals
from .names import Models
from .reader import ATTEMPTS, Reader
from .regions import is_quantized
from .storage.locations import AnyPath
from .storage.manifest import Damaged


def load(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    weights_only: bool = True,
) -> Any:
    """Loads a checkpoint that any number of ranks saved, and returns its `extra`. Call it on every rank.

    `model` and `optimizer` may be lists, as they were in `save`. Files, names and shapes are all checked before any
    weight changes. Reading runs no code from the checkpoint. With `weights_only=False` it may hold any object, so
    pass that only for one that you trust.
    """
    modules, listed = names.modules_in(model), optimizers.listed(optimizer)
    return load_on(Ranks.holding(nn.ModuleList(modules), "a load"), path, modules, listed, weights_only)


def load_on(ranks: Ranks, path: AnyPath, modules: list[nn.Module], listed: list[Optimizer], weights_only: bool) -> Any:
    for attempts_left in reversed(range(ATTEMPTS)):
        with signals.doing("a load"), Reader(path, ranks, weights_only) as reader:
            plan = _Plan(reader, modules, listed)
            is_part = len(set(ranks.each(plan.look_at_models))) > 1 or not ranks.are_whole_job
            try:
                ranks.each(functools.partial(plan.read_and_check, is_part))
            except Damaged:
                # Where there are no locks, a save removes the old files from under a load.
                if attempts_left and reader.was_replaced():
                    continue
                raise
            ranks.each(plan.carry_out)
            leaves_optimizer = not listed and bool(reader.optimizer_sections())
            runs.note_load(modules, reader.path, reader.run, leaves_optimizer)
            return plan.extra


class _Plan:
    def __init__(self, reader: Reader, modules: list[nn.Module], listed: list[Optimizer]) -> None:
        self._reader, self._modules, self._optimizers = reader, modules, listed

    def look_at_models(self) -> str:
        """Returns a digest of their names."""
        self._models = Models(self._modules, are_apart=bool(self._reader.under((names.numbered("model", 1),))))
        self._units = dict.fromkeys(filter(None, map(unit_holding, self._models.parameters.values())))
        # Taking the `state_dict` has resharded every unit that could be.
        for unit in self._units:
            if unit.groups[0].store.shows_gathered and any(entry.gathered is not None for entry in unit.entries):
                raise RuntimeError(f"'{unit.label}' is in a forward or a backward. Load between steps.")
        return names.digest(name for state in self._models.states for name in state)

    def read_and_check(self, is_part: bool) -> None:
        """Everything is read and verified here, and no weight changes. With `is_part`, other ranks hold the rest."""
        reader = self._reader
        self._keys: dict[str, dict[str, str]] = {}
        self._values: dict[str, Any] = {}
        for section, wanted in self._models.by_section().items():
            keys = reader.model_keys(wanted) if section == "model" else reader.keys_in((section,), wanted)
            if not keys and wanted:
                raise RuntimeError(f"{reader.path} holds fewer models than were given. Pass the list that was saved.")
            names.require_same(wanted, keys, "the model", reader.path, is_part)
            for name, value in wanted.items():
                info = reader.tensor_info(keys[name])
                if isinstance(value, Tensor) and (info is None or info.size != value.shape):
                    raise RuntimeError(
                        f"'{name}' has shape {list(value.shape)} in the model and {info and list(info.size)} in "
                        f"{reader.path}. Build the model as it was when it was saved."
                    )
                self._values[keys[name]] = value
            self._keys[section] = keys
        self._optimizer_states = optimizers.read_states(reader, self._models, self._optimizers, is_part)
        self._buffers = buffers.to_restore(reader, self._models)
        self._trees = reduction_trees.to_restore(reader, self._models)
        self.extra = extra.read(reader, self._models)
        self._put_in_place = reader.data.prepare(self._values)

    def carry_out(self) -> None:
        for unit in self._units:
            unit.core.discard_kept_gradients()
        for units, tree in self._trees:
            declare(units, tree)
        self._put_in_place()
        for module, section, state in zip(self._modules, self._models.sections, self._models.states, strict=True):
            self._load_model(module, state, self._keys[section])
        for buffer, saved in self._buffers:
            buffer.detach().copy_(saved)
        for optimizer, state in zip(self._optimizers, self._optimizer_states, strict=True):
            optimizer.load_state_dict(state)

    def _load_model(self, module: nn.Module, state: dict[str, Any], keys: dict[str, str]) -> None:
        for name, value in list(state.items()):
            state[name] = self._values[keys[plain_name(name)]]
            if isinstance(value, Tensor) and is_quantized(local_of(value)):  # Not every such class can copy.
                del state[name]
        # The tensors are already in place. This is for the model's own hooks and extra state.
        unaccepted = module.load_state_dict(state, strict=False).unexpected_keys
        # bitsandbytes saves state that it cannot load. That is harmless only if the model has it already.
        current = module.state_dict() if unaccepted else {}
        for name in unaccepted:
            if not torch.equal(local_of(current[name]), local_of(state[name])):
                raise RuntimeError(
                    f"isoshard: the model cannot load '{name}', and its own differs, so it is now only partly loaded. "
                    "Build it from the same pretrained weights as the saved one."
                )
