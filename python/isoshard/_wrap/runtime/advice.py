"""Adds what to do to the errors that DTensor raises about shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ... import _C
from ..._torch.internals import frames, in_backward, raisers_of_dispatch_errors
from ..._torch.patching import around
from .model import live_units, unit_holding

_MIXED = "got mixed torch.Tensor and DTensor"
_UNSUPPORTED = ("Sharding propagation failed", "does not have a sharding strategy")
# Where a weight or its gradient usually meets a plain tensor. Elsewhere, DTensor's own error says that it did.
_MEETING_WEIGHTS = (
    "linear matmul einsum tensordot mm addmm bmm mv addmv dot embedding embedding_bag conv1d conv2d conv3d convolution "
    "layer_norm rms_norm group_norm batch_norm cat stack where masked_fill_ copy_ add add_ sub sub_ mul mul_ div div_ "
    "addcmul addcmul_ addcdiv_ lerp lerp_ mse_loss cosine_similarity equal allclose"
)


def running_optimizer() -> Optimizer | None:
    """The one whose `step` this thread is in."""
    owners = (frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == "step")
    return next((owner for owner in owners if isinstance(owner, Optimizer)), None)


def watch() -> None:
    """It also counts the writes of `foreach` operators, which go through the same kernel."""
    names = {f"aten::{name}" for name in _MEETING_WEIGHTS.split()}
    _C.watch_dtensor_operators(DTensor, names, lambda raw: _advice_on(raw.decode(errors="replace")))

    def run_with_advice(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except RuntimeError as error:
            if (advice := _advice_on(str(error))) is None:
                raise
            raise RuntimeError(f"isoshard: {advice}") from None

    for owner, name in raisers_of_dispatch_errors():
        around(owner, name)(run_with_advice)


def _advice_on(text: str) -> str | None:
    if text.startswith("isoshard") or not any(sign in text for sign in (_MIXED, *_UNSUPPORTED)):
        return None
    cause = text.partition("\n")[0].removeprefix("RuntimeError: ")
    # A step runs its closure, which is the user's forward, with gradients on.
    optimizer = None if torch.is_grad_enabled() else running_optimizer()
    if optimizer and any(unit_holding(p) for group in optimizer.param_groups for p in group["params"]):
        return (
            f"{type(optimizer).__name__} cannot update sharded parameters, and its step was left half done. Use an "
            "optimizer that works element by element, such as AdamW, or wrap the modules that need this one with "
            f"isoshard.replicate. DTensor says: {cause}"
        )
    if _MIXED not in text or all(unit.placing.is_replicated for unit in [*live_units.values()]):
        return None
    # A recomputed forward runs with gradients on.
    if in_backward() and not torch.is_grad_enabled():
        # A hook fails where the two gradients are added.
        hook = " If you did, and the shard has a hook, give the penalty a backward of its own." * ("aten.add" in cause)
        return (
            "a backward mixed a DTensor with a plain tensor. A penalty on shards is a DTensor, and adding it to a "
            "plain loss makes that one too. Call reshard() on the model before you compute the penalty, and add "
            f"penalty.full_tensor() to the loss.{hook} DTensor says: {cause}"
        )
    return (
        "an operator got both a DTensor and a plain tensor. A parameter under fully_shard is a DTensor shard, except "
        "while its unit is gathered: in that module's own call, and after it if it does not reshard, as the root does "
        "not. To use a weight elsewhere, call unshard() on its unit first, or move the use into a method and pass that "
        "to register_fsdp_forward_method. To work on shards, call reshard() on every model first. "
        f"DTensor says: {cause}"
    )
