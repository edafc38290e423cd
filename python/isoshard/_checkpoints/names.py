"""Names in a checkpoint: a module's own, without what wrappers add, as stock `get_state_dict` gives them."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._slots import plain_name
from .._stand_ins import stored_for
from .._torch_internals import uncompiled


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}. Pass the path, then the nn.Module.")
    model = uncompiled(model)
    return unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


def model_state(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise RuntimeError(f"'{key}' is on the meta device. Call to_empty first.")
    return state


def names_by_group(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[dict[str, torch.Tensor]]:
    """Each of the optimizer's groups, with its parameters by name."""
    names = {stored_for(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        group["params"][:] = map(stored_for, group["params"])
        for parameter in group["params"]:
            if parameter not in names:
                raise RuntimeError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not in the model. "
                    "Pass a module that holds all of the optimizer's parameters."
                )
    return [{names[parameter]: parameter for parameter in group["params"]} for group in optimizer.param_groups]
