"""Lets torch's distributed checkpoints load an optimizer in which some parameters never had a gradient.

Torch makes a state for every parameter by a step with zero gradients, and then demands all of them from the checkpoint.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import default_planner
from torch.optim import Optimizer

from .._torch.internals import LOAD_OPTIMIZER_STATES
from .._torch.patching import around
from .resuming import KEY

_IS_UNSAVED = "_isoshard_is_unsaved"  # It marks a tensor of such a state, which the checkpoint has left as it was.


def allow_missing() -> None:
    around(default_planner, "create_default_local_load_plan")(_plan)
    around(*LOAD_OPTIMIZER_STATES)(_load)


def _plan(create_plan: Callable[..., Any], state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any) -> Any:
    saved, kept = metadata.state_dict_metadata, {}
    owners = {name.rpartition(".")[0] for name in saved}
    for key, value in state_dict.items():
        root, _, rest = str(key).partition("state.")
        has_no_state = (
            f"{root}param_groups.0.params" in saved and f"{root}state.{rest}".rpartition(".")[0] not in owners
        )
        if key not in saved and has_no_state and not rest[:1].isdigit() and hasattr(value, "__dict__"):
            setattr(value, _IS_UNSAVED, True)
        elif key in saved or not str(key).endswith(KEY):  # A checkpoint from outside reproducible mode lacks that.
            kept[key] = value
    return create_plan(kept, metadata, *args, **kwargs)


def _load(load: Callable[..., None], model: Any, optimizers: tuple[Optimizer, ...], saved: Any, info: Any) -> None:
    names, stateless = set[str](), None
    if saved and "state" in saved:
        has_state = {
            name for name, state in saved["state"].items() if not any(hasattr(v, _IS_UNSAVED) for v in state.values())
        }
        names = {name for group in saved["param_groups"] for name in group["params"]} - has_state
        stateless = None if saved["state"] else saved
    if info.full_state_dict and info.broadcast_from_rank0 and dist.is_initialized():
        dist.broadcast_object_list(message := [(names, stateless)])
        names, stateless = message[0]
    if stateless is not None:  # Torch would look for a tensor that shows the device, as in SGD with momentum.
        for optimizer in optimizers:
            _load_groups(optimizer, stateless["param_groups"], info)
        return
    load(model, optimizers, saved, dataclasses.replace(info, strict=False) if names else info)
    for optimizer in optimizers:
        for parameter in [each for each in optimizer.state if set(info.fqn_param_mapping.get(each, ())) & names]:
            del optimizer.state[parameter]


def _load_groups(optimizer: Optimizer, groups: list[dict[str, Any]], info: Any) -> None:
    own = {
        name for group in optimizer.param_groups for each in group["params"] for name in info.fqn_param_mapping[each]
    }
    mine = [group for group in groups if not group["params"] or own.intersection(group["params"])]
    optimizer.load_state_dict({"state": {}, "param_groups": mine})
