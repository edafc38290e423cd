"""`load`."""

import io
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._ranks import Ranks
from .._slots import plain_name
from .._torch_internals import local_of
from . import names
from .reader import KeyPath, Reader

# They say how this process computes the update, not what it is.
_IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Loads a checkpoint that any number of ranks saved, and returns its `extra`. Call it on every rank.

    Files, names and shapes are all checked before any weight changes. A checkpoint contains pickles, so load only
    those that you trust.
    """
    model = names.unwrapped(model)
    ranks = Ranks.holding(model, "a load")
    reader = Reader(Path(path), ranks)
    plans: list[_Plan] = []
    ranks.each(lambda: plans.append(_Plan(reader, model, optimizer)))
    return plans[0].carry_out()


class _Plan:
    def __init__(self, reader: Reader, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._reader, self._model, self._optimizer = reader, model, optimizer
        self._state = names.model_state(model)
        wanted = {plain_name(name): value for name, value in self._state.items()}
        self._keys = reader.model_keys(wanted)
        _require_same_names(wanted, self._keys, "the model", reader.path)
        for name, value in wanted.items():
            info = reader.tensor_info(self._keys[name])
            if isinstance(value, Tensor) and (info is None or info.size != value.shape):
                raise RuntimeError(
                    f"'{name}' has shape {list(value.shape)} in the model and {info and list(info.size)} in "
                    f"{reader.path}. Build the model as it was when it was saved."
                )
        self._section = None if optimizer is None else self._find_optimizer()
        self._groups = [] if optimizer is None else names.names_by_group(model, optimizer)

    def _find_optimizer(self) -> KeyPath:
        sections = self._reader.optimizer_sections()
        if len(sections) != 1:
            raise RuntimeError(f"{self._reader.path} holds {len(sections)} optimizers. Load it with optimizer=None.")
        return sections[0]

    def carry_out(self) -> Any:
        # What can still turn out not to fit is read first, into new memory.
        optimizer_state = None if self._section is None else self._read_optimizer(self._section)
        extra = self._read_extra()
        values = self._reader.read({self._keys[plain_name(name)]: value for name, value in self._state.items()})
        for name in self._state:
            self._state[name] = values[self._keys[plain_name(name)]]
        # The tensors are already in place. This is for the model's own hooks and extra state.
        unaccepted = self._model.load_state_dict(self._state, strict=False).unexpected_keys
        # bitsandbytes saves state that it cannot load. That is harmless only if the model has it already.
        current = self._model.state_dict() if unaccepted else {}
        for name in unaccepted:
            if not torch.equal(local_of(current[name]), local_of(self._state[name])):
                raise RuntimeError(
                    f"isoshard: the model cannot load '{name}', and its own differs, so it is now only partly loaded. "
                    "Build it from the same pretrained weights as the saved one."
                )
        if self._optimizer is not None and optimizer_state is not None:
            self._optimizer.load_state_dict(optimizer_state)
        return extra

    def _read_whole(self, keys: Mapping[KeyPath, str]) -> Any:
        if not keys:
            return None
        values = self._reader.read({key: self._reader.blank(key) for key in keys.values()})
        return _nest({path: values[key] for path, key in keys.items()})

    def _read_extra(self) -> Any:
        pickled = self._read_whole(self._reader.under(("isoshard_extra",)))
        if pickled is None:
            return self._read_whole(self._reader.under(("extra",)))
        return torch.load(io.BytesIO(pickled.numpy().tobytes()), map_location="cpu", weights_only=False)

    def _read_optimizer(self, section: KeyPath) -> dict[str, Any]:
        """In the form that `Optimizer.load_state_dict` takes."""
        assert self._optimizer is not None
        reader = self._reader
        saved_groups = self._read_whole(reader.under((*section, "param_groups")))
        if not isinstance(saved_groups, list) or len(saved_groups) != len(self._groups):
            raise RuntimeError(
                f"isoshard: the optimizer has {len(self._groups)} parameter groups, and {reader.path} has "
                f"{len(saved_groups)}. Build the optimizer as it was when it was saved."
            )
        parameters = {name: parameter for group in self._groups for name, parameter in group.items()}
        numbers = {name: number for number, name in enumerate(parameters)}
        groups: list[dict[str, Any]] = []
        for saved, own, members in zip(saved_groups, self._optimizer.param_groups, self._groups, strict=True):
            saved_names = [_find(name, parameters) for name in saved["params"]]
            _require_same_names(members, saved_names, f"the optimizer's group {len(groups)}", reader.path)
            _require_same_kind(self._optimizer, saved, reader.path)
            kept = {option: own[option] for option in _IMPLEMENTATION_OPTIONS if option in own}
            groups.append(own | saved | kept | {"params": [numbers[name] for name in members]})

        keys = {(_find(path[0], parameters), *path[1:]): key for path, key in reader.under((*section, "state")).items()}
        values = reader.read(
            {key: self._blank_state(key, path, parameters[str(path[0])]) for path, key in keys.items()}
        )
        states = _nest({path: values[key] for path, key in keys.items()}) if keys else {}
        return {"state": {numbers[name]: state for name, state in states.items()}, "param_groups": groups}

    def _blank_state(self, key: str, path: KeyPath, parameter: Tensor) -> Any:
        info = self._reader.tensor_info(key)
        if info is not None and info.size == parameter.shape and path[-1] != "step":
            return torch.empty_like(parameter, dtype=info.properties.dtype)
        return self._reader.blank(key)


def _find(saved_name: object, names: Collection[str]) -> str:
    name = plain_name(str(saved_name))
    return name if name in names else name.removeprefix("module.")


def _require_same_names(ours: Collection[str], saved: Collection[str], what: str, path: Path) -> None:
    for extra, has, lacks in ((set(ours) - set(saved), what, path), (set(saved) - set(ours), path, what)):
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise RuntimeError(
                f"isoshard: {has} has '{min(extra)}'{more}, which {lacks} lacks. Build it as it was when it was saved."
            )


def _require_same_kind(optimizer: torch.optim.Optimizer, saved: dict[str, Any], path: Path) -> None:
    """Releases of torch add switches, but an optimizer's numeric settings stay."""
    for option, value in optimizer.defaults.items():
        if option not in saved and isinstance(value, float | tuple):
            raise RuntimeError(
                f"isoshard: the optimizer in {path} has no '{option}', so it was not a {type(optimizer).__name__}. "
                "Use the same kind of optimizer, or load with optimizer=None."
            )


def _nest(values: dict[Any, Any]) -> Any:
    """Rebuilds dicts and lists from values by path. An integer in a path is a place in a list."""
    if () in values:
        return values[()]
    children: dict[str | int, dict[KeyPath, Any]] = {}
    for path, value in values.items():
        children.setdefault(path[0], {})[path[1:]] = value
    if all(isinstance(step, int) for step in children):
        return [_nest(children[step]) for step in sorted(children)]
    return {step: _nest(child) for step, child in children.items()}
