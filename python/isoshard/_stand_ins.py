"""Tensors that look like a unit's parameter and are not: its gathered copy, and what it was before sharding.

Neither ever gets a gradient, so an optimizer that held one would silently train nothing.
"""

from typing import NoReturn

import torch
from torch import Tensor

_ATTRIBUTE = "_isoshard_stored"


def mark(stand_in: Tensor, stored: Tensor) -> None:
    vars(stand_in)[_ATTRIBUTE] = stored


def stored_for(tensor: Tensor) -> Tensor:
    """The parameter that holds the values and gets the gradient."""
    return vars(tensor).get(_ATTRIBUTE, tensor)


def forbid_training(original: Tensor, name: str) -> None:
    def complain(gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            f"isoshard: {name} was sharded, but the tensor that it was before is still being trained through "
            "something outside that unit. If the weight is tied, wrap both of its modules in one unit."
        )

    if original.requires_grad:
        original.register_hook(complain)


def swap_in_stored_parameters(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if _ATTRIBUTE not in vars(parameter):
                continue
            if optimizer.state.get(parameter):
                raise RuntimeError(
                    "isoshard: this optimizer has state for a parameter that has since been sharded. "
                    "Make the optimizer after wrapping the model."
                )
            group["params"][index] = stored_for(parameter)
