"""Replaces those of torch's functions whose bits depend on where shards are cut: norms, Muon and fused CPU updates."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .. import _C
from .._torch.internals import fused_update, local_of
from .._torch.patching import around, replace_everywhere
from .._training import muon, optim
from .._wrap.parameters.stand_ins import stored_for
from .._wrap.shards.wholes import replicated_on


def replace() -> None:
    replace_everywhere(nn.utils.clip_grad_norm_, _clip_grad_norm)
    replace_everywhere(nn.utils.get_total_norm, _get_total_norm)
    for name in ("adam", "sgd", "adagrad"):
        module, attribute, plain = fused_update(name)
        around(module, attribute)(functools.partial(_update_unfused, name, plain))

    @around(torch.optim.Muon, "step")
    def _(_step: object, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        return muon.take_step(optimizer, closure)

    # Torch adds its hooks to a class's `step` with the first instance, unless that has this mark.
    torch.optim.Muon.step.hooked = False  # type: ignore[attr-defined]


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _like_torchs(norm: Tensor, tensors: Iterable[Tensor | None]) -> Tensor:
    """The norm of DTensors is a DTensor, and scripts call `full_tensor` on it."""
    mesh = next((tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)), None)
    return norm if mesh is None else replicated_on(mesh, norm)


@functools.wraps(nn.utils.clip_grad_norm_)
def _clip_grad_norm(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    listed = _listed(parameters)
    return _like_torchs(optim.clip_grad_norm_(listed, *args, **kwargs), (stored_for(p).grad for p in listed))


@functools.wraps(nn.utils.get_total_norm)
def _get_total_norm(
    tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: object = None
) -> Tensor:
    listed = _listed(tensors)
    return _like_torchs(optim.total_norm(listed, norm_type, error_if_nonfinite), listed)


def _update_unfused(
    name: str, plain: Callable[..., None], fused: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """A fused CPU kernel rounds the last few elements of a tensor in another way than the rest."""
    given = inspect.signature(fused).bind(*args, **kwargs).arguments
    if not given["params"] or not all(local_of(parameter).is_cpu for parameter in given["params"]):
        return fused(*args, **kwargs)
    if given["found_inf"] is not None and local_of(given["found_inf"]).item():
        return None
    for gradient in given["grads"] if given["grad_scale"] is not None else ():
        local_of(gradient).div_(local_of(given["grad_scale"]))
    if name != "adam" or given["has_complex"] or (given["weight_decay"] and not given["decoupled_weight_decay"]):
        return plain(**given | {"grad_scale": None, "found_inf": None})
    largest = given["max_exp_avg_sqs"] or [None] * len(given["params"])
    columns = (given[key] for key in ("params", "grads", "state_steps", "exp_avgs", "exp_avg_sqs"))
    rows: list[Any] = [tuple(map(local_of, row)) for row in zip(*columns, largest, strict=True)]
    rate, beta1, beta2, eps, decay = (float(given[key]) for key in ("lr", "beta1", "beta2", "eps", "weight_decay"))
    _C.adamw_step(rows, rate, beta1, beta2, eps, decay, given["maximize"], None)
    torch.autograd.graph.increment_version([p for p in given["params"] if isinstance(p, DTensor)])
    return None
