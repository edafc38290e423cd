"""Tensors that look like a unit's parameter and are not: its gathered copy, and what it was before sharding.

Neither ever gets a gradient, so an optimizer that held one would silently train nothing.
"""

from typing import NoReturn

import torch
from torch import Tensor

_ATTRIBUTE = "_isoshard_stored"
_SHARD = "_isoshard_shard"
_REDIRECTED = ("register_hook", "register_post_accumulate_grad_hook")


def mark(stand_in: Tensor, stored: Tensor) -> None:
    vars(stand_in)[_ATTRIBUTE] = stored


def users_attributes(tensor: Tensor) -> dict[str, object]:
    return {key: value for key, value in vars(tensor).items() if key not in (_ATTRIBUTE, _SHARD, *_REDIRECTED)}


def is_shard(tensor: Tensor) -> bool:
    """It stays so after its model has been deleted."""
    return _SHARD in vars(tensor)


def stored_for(tensor: Tensor) -> Tensor:
    """The parameter that holds the values and gets the gradient."""
    return getattr(tensor, _ATTRIBUTE, tensor)


def retire(original: Tensor, stored: Tensor, name: str) -> None:
    """For a parameter that has been sharded, and that the user may still hold."""

    def refuse(gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            f"isoshard: {name} was sharded, but the tensor that it was before is still being trained through "
            "something outside that unit. If the weight is tied, wrap both of its modules in one unit."
        )

    if original.requires_grad:
        Tensor.register_hook(original, refuse)
    mark(original, stored)
    vars(stored)[_SHARD] = True
    for method in _REDIRECTED:
        setattr(original, method, getattr(stored, method))


def swap_in_stored_parameters(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if not hasattr(parameter, _ATTRIBUTE):  # In a compiled step, torch 2.10 fails on a tensor's `vars`.
                continue
            if optimizer.state.get(parameter):
                raise RuntimeError(
                    "isoshard: this optimizer has state for a parameter that has since been sharded. "
                    "Make the optimizer after wrapping the model."
                )
            group["params"][index] = stored_for(parameter)
