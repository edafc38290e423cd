"""Optimizers' state in a checkpoint, laid out as stock `get_optimizer_state_dict` does it."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch.internals import is_wrapper, local_of, quantized_state_for
from .._training.optim import initial_adam_state
from .._wrap.parameters.slots import plain_name
from . import names
from .names import Models
from .reader import Reader, nest
from .storage.locations import Location
from .writing import KeyPath

Optimizers = Optimizer | Sequence[Optimizer] | None

# They say how this process computes the update, or what it calls its parameters, and not what the update is.
_OWN_OPTIONS = ("foreach", "fused", "capturable", "differentiable", "param_names")
# Releases of torch have added these to optimizers that lacked them.
_LATE_OPTIONS = ("maximize", "decoupled_weight_decay")
_KIND = "isoshard_kind"
_STOCK_KINDS = {kind for kind in vars(torch.optim).values() if isinstance(kind, type) and Optimizer in kind.__mro__[1:]}


def listed(optimizer: Optimizers) -> list[Optimizer]:
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"isoshard: the optimizer is a {type(each).__name__}. Pass an optimizer, or a list of them."
            )
        if hasattr(each, "consolidate_state_dict"):
            raise TypeError(
                f"isoshard: each rank's {type(each).__name__} has a part of the state, which a checkpoint cannot put "
                "together. Use the plain optimizer, and fully_shard with reshard_after_forward=False, which divides "
                "the state too."
            )
    return optimizers  # type: ignore[return-value]


def sections_of(models: Models, optimizers: list[Optimizer]) -> dict[str, dict[str, Any]]:
    """Optimizers share one section, unless a parameter is in two of them. Stock's function would step a new one."""
    groups_of_each = [models.names_by_group(optimizer) for optimizer in optimizers]
    members = [name for by_group in groups_of_each for group in by_group for name in group]
    are_apart = len(set(members)) < len(members)
    sections: dict[str, dict[str, Any]] = {}
    for place, (optimizer, by_group) in enumerate(zip(optimizers, groups_of_each, strict=True)):
        name = names.numbered("optimizer", place if are_apart else 0)
        section, packed = sections.setdefault(name, {"state": {}, "param_groups": []}), optimizer.state_dict()
        if not {"state", "param_groups"} <= packed.keys():
            raise RuntimeError(
                f"isoshard: the state_dict of {type(optimizer).__name__} has the keys {list(packed)}, and not torch's "
                "'state' and 'param_groups'. Leave out the optimizer, and save extra=optimizer.state_dict(). To "
                "resume, give the extra that the load returns to optimizer.load_state_dict."
            )
        for group, parameters in zip(packed["param_groups"], by_group, strict=True):
            section["param_groups"].append(group | {"params": list(parameters), _KIND: _kind_of(optimizer)})
            for index, (name, parameter) in zip(group["params"], parameters.items(), strict=True):
                if state := packed["state"].get(index):
                    section["state"][name] = state
                elif parameter.requires_grad and isinstance(optimizer, torch.optim.Adam):
                    # Stock loading wants state for every trainable parameter. This is what Adam would start from.
                    section["state"][name] = initial_adam_state(parameter, group["amsgrad"])
    return sections


def read_states(reader: Reader, models: Models, optimizers: list[Optimizer], is_part: bool) -> list[dict[str, Any]]:
    """For each optimizer, what its `load_state_dict` takes."""
    if not optimizers:
        return []
    sections = {section: _read_groups(reader, section, models) for section in reader.optimizer_sections()}
    if len(sections) not in (1, len(optimizers)):
        raise RuntimeError(
            f"{reader.path} holds {len(sections)} optimizers, and was given {len(optimizers)}. Pass the list that was "
            "saved, or load it with optimizer=None."
        )
    states, unclaimed = [], list(sections)
    for optimizer in optimizers:
        by_group = models.names_by_group(optimizer)
        members = {name for group in by_group for name in group}
        section = max(unclaimed, key=lambda s: members == {name for group in sections[s] for name in group["params"]})
        if len(sections) > 1:
            unclaimed.remove(section)
        states.append(_read_state(reader, section, sections[section], optimizer, by_group, is_part))
    left = [group for groups in sections.values() for group in groups if group["params"]]
    if left and not is_part:
        raise RuntimeError(
            f"{reader.path} has a parameter group, with '{left[0]['params'][0]}', that no optimizer here has. "
            "Build the optimizers as they were when they were saved, and pass them all."
        )
    return states


def _read_groups(reader: Reader, section: KeyPath, models: Models) -> list[dict[str, Any]]:
    groups = reader.read_whole(reader.under((*section, "param_groups")))
    if not isinstance(groups, list):
        raise RuntimeError(f"the optimizer in {reader.path} has no list of groups. Load it with optimizer=None.")
    return [
        group | {"params": [_find(name, models.parameters) for name in group.get("params", ())]} for group in groups
    ]


def _read_state(
    reader: Reader,
    section: KeyPath,
    saved_groups: list[dict[str, Any]],
    optimizer: Optimizer,
    by_group: list[dict[str, Tensor]],
    is_part: bool,
) -> dict[str, Any]:
    """Takes the groups that it uses out of `saved_groups`."""
    parameters = {name: parameter for group in by_group for name, parameter in group.items()}
    numbers = {name: number for number, name in enumerate(parameters)}
    groups = []
    for place, (own, members) in enumerate(zip(optimizer.param_groups, by_group, strict=True)):
        # A pipeline's stages each save their part of a group.
        matches = [group for group in saved_groups if not members.keys().isdisjoint(group["params"])]
        saved_names = [name for group in matches for name in group["params"]]
        names.require_same(members, saved_names, f"the optimizer's group {place}", reader.path, is_part)
        matches = matches or [group for group in saved_groups if not group["params"]][:1]
        options = [{k: v for k, v in group.items() if k not in ("params", *_OWN_OPTIONS)} for group in matches]
        if len(set(map(repr, options))) > 1:
            raise RuntimeError(
                f"the optimizer's group {place} was {len(options)} groups with different options in {reader.path}. "
                "Build the optimizer as it was when it was saved."
            )
        saved = options[0] if options else {}
        if options:
            _require_same_kind(optimizer, own, saved, reader.path)
        saved.pop(_KIND, None)
        groups.append(own | saved | {"params": [numbers[name] for name in members]})
        if not is_part:
            saved_groups[:] = [group for group in saved_groups if not any(group is match for match in matches)]

    keys = {(_find(path[0], parameters), *path[1:]): key for path, key in reader.under((*section, "state")).items()}
    keys = {path: key for path, key in keys.items() if path[0] in parameters}
    values = {key: _blank(reader, key, path, parameters[str(path[0])], optimizer) for path, key in keys.items()}
    reader.data.read(values)
    states = nest({path: values[key] for path, key in keys.items()}) if keys else {}
    return {"state": {numbers[name]: state for name, state in states.items()}, "param_groups": groups}


def _blank(reader: Reader, key: str, path: KeyPath, parameter: Tensor, optimizer: Optimizer) -> Any:
    """`None` for a value that is read whole."""
    info = reader.tensor_info(key)
    if info is None or info.size != parameter.shape or path[-1] == "step":
        return None
    if (quantized := quantized_state_for(optimizer, parameter, str(path[-1]))) is not None:
        return quantized
    # Optimizers use `zeros_like`, so a tensor subclass has that one.
    make = torch.zeros_like if is_wrapper(local_of(parameter)) else torch.empty_like
    return make(parameter, dtype=info.properties.dtype)


def _find(saved_name: object, known: Collection[str]) -> str:
    name = plain_name(str(saved_name))
    return name if name in known else name.removeprefix("module.")


def _kind_of(optimizer: Optimizer) -> str:
    """The class of torch's that it is, or else its own. AdamW is Adam with a switch."""
    inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it.
    stock = [kind for kind in type(inner).__mro__ if kind in _STOCK_KINDS]
    return f"torch.optim.{stock[-1].__name__}" if stock else type(inner).__name__


def _require_same_kind(optimizer: Optimizer, own: dict[str, Any], saved: dict[str, Any], path: Location) -> None:
    """Stock checkpoints do not name the class, so the options must tell."""
    kind, saved_kind = _kind_of(optimizer), saved.get(_KIND)
    is_stock = kind.startswith("torch.")
    # Another library's AdamW may well load torch's state, and has switches of its own.
    both_stock = is_stock and (saved_kind or kind).startswith("torch.")
    stock_options = {name for stock in _STOCK_KINDS for name in inspect.signature(stock).parameters}
    telling = stock_options - {*_OWN_OPTIONS, *_LATE_OPTIONS} if both_stock else set()
    numeric = {name for name, value in optimizer.defaults.items() if isinstance(value, float | tuple)}
    lacking = [name for name in optimizer.defaults if name not in saved and name in numeric | telling]
    surplus = [name for name in saved if name not in own and name in telling]
    decay = "decoupled_weight_decay"
    if lacking or surplus:
        sign = f"has no '{lacking[0]}'" if lacking else f"has '{surplus[0]}'"
    elif saved_kind not in (None, kind) and is_stock == saved_kind.startswith("torch."):
        sign = f"is a {saved_kind}"
    elif saved.get("weight_decay") and decay in own and saved.get(decay, own[decay]) != own[decay]:
        sign = f"has {decay}={saved[decay]}"
    else:
        saved.pop(decay, None)
        return
    raise RuntimeError(
        f"isoshard: the optimizer in {path} {sign}, so it was not a {type(optimizer).__name__}. "
        "Use the same kind of optimizer, or load with optimizer=None."
    )
