"""`save`."""

import io
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._optim import initial_adam_state
from .._ranks import Ranks
from .._slots import plain_name
from . import folder, names
from .manifest import Checksum, Manifest
from .writing import write


def save(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None, extra: Any = None
) -> None:
    """Writes a checkpoint folder, or replaces the checkpoint in it. Call it on every rank.

    Each rank writes its own shards. Whatever stops the save, the folder holds the old checkpoint or the new one,
    whole. `extra` is any value that can be pickled, such as a step count; rank 0's is kept.
    """
    model = names.unwrapped(model)
    ranks, target = Ranks.holding(model, "a save"), Path(path)
    state: dict[str, Any] = {}

    def prepare() -> str:
        state.update(_state_of(model, optimizer, extra if ranks.rank == 0 else None))
        return os.path.abspath(target)

    if len(paths := set(ranks.each(prepare))) > 1:
        raise RuntimeError(f"isoshard: ranks are saving to different folders, {sorted(paths)}. Give all the same one.")
    try:
        staging = ranks.first(lambda: folder.begin(target))
        ranks.each(lambda: _require_shared(staging))
        write(state, staging, ranks)

        files = ranks.first(lambda: folder.staged_data_files(target))
        parts: list[Manifest] = ranks.each(lambda: {f.name: Checksum.of(f) for f in files[ranks.rank :: ranks.count]})
        ranks.first(lambda: folder.commit(target, {name: part[name] for part in parts for name in part}))
    except RuntimeError as error:
        raise RuntimeError(f"{error}\nThe save to {target} failed. A checkpoint that was there still loads.") from error
    finally:
        if ranks.rank == 0:
            folder.discard_staged(target)


def _require_shared(staging: Path) -> None:
    if not staging.is_dir():
        raise RuntimeError(
            f"{staging.parent} is not the folder that rank 0 sees. Save to storage that all ranks share."
        )


def _state_of(model: nn.Module, optimizer: torch.optim.Optimizer | None, extra: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"model": {plain_name(key): value for key, value in names.model_state(model).items()}}
    if optimizer is not None:
        state["optimizer"] = _optimizer_state(model, optimizer)
    if extra is not None:
        # As one value: flattening would turn its keys into strings and drop its empty containers.
        pickled = io.BytesIO()
        torch.save(extra, pickled)
        state["isoshard_extra"] = torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8).clone()
    if hasattr(config := getattr(model, "config", None), "to_json_string"):
        state["transformers_config"] = config.to_json_string()  # type: ignore[union-attr]
    return state


def _optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """As stock `get_optimizer_state_dict` lays it out. That function would take a step on a new optimizer."""
    by_group = names.names_by_group(model, optimizer)
    packed = optimizer.state_dict()
    states, groups = {}, []
    for group, parameters in zip(packed["param_groups"], by_group, strict=True):
        groups.append(group | {"params": list(parameters)})
        for index, (name, parameter) in zip(group["params"], parameters.items(), strict=True):
            if state := packed["state"].get(index):
                states[name] = state
            elif parameter.requires_grad and isinstance(optimizer, torch.optim.Adam):
                # Stock loading wants state for every trainable parameter. This is what Adam would start from.
                states[name] = initial_adam_state(parameter, group["amsgrad"])
    return {"state": states, "param_groups": groups}
