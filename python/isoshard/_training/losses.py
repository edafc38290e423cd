"""Losses that are normalised over a whole step, so that nothing in a training loop needs the number of ranks."""

from collections.abc import Iterable, Sequence
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _C
from .._torch.internals import stock_fsdp_groups, stock_fsdp_sums
from .._wrap.api.controls import stock_fsdp_modules
from .._wrap.runtime import stages
from .._wrap.runtime.engines import engine_for
from .._wrap.runtime.model import named_units
from . import dealer

Models = nn.Module | Sequence[nn.Module]


def loss_weights(
    labels: Tensor,
    by: Literal["token", "sample", "sqrt"] = "token",
    *,
    ignore_index: int = -100,
    sequence_ids: Tensor | None = None,
) -> Tensor:
    """A weight for each label, and zero where the label is `ignore_index`.

    A sample of n valid tokens counts n times by `"token"`, once by `"sample"`, and sqrt(n) times by `"sqrt"`. A sample
    runs along the last dimension of `labels`. For packed rows, give `sequence_ids` of the same shape: a new sample
    starts wherever the id changes.
    """
    if by not in _C.Weighting.__members__:
        raise ValueError(f"isoshard: a loss cannot be weighted by {by!r}. Use 'token', 'sample' or 'sqrt'.")
    return _C.loss_weights(labels, _C.Weighting.__members__[by], ignore_index, sequence_ids)


class StepLoss:
    """The weighted mean of the losses of every token of one optimizer step, on all ranks.

        loss = StepLoss(model, [loss_weights(labels) for _, labels in batches])
        for index, (inputs, labels) in enumerate(batches):
            loss.of(index, F.cross_entropy(model(inputs).mT, labels, reduction="none")).backward()
        print(loss.value())

    Make it on every rank, with the weights of that rank's micro-batches. The model must be in SUM mode. In a
    pipeline, `model` is this rank's stage or stages, and with `pp_mesh` every stage gets the `value`.
    """

    def __init__(self, model: Models, weights: Iterable[Tensor], *, pp_mesh: DeviceMesh | None = None) -> None:
        # `as_tensor` would move a tensor to the default device, and make the host wait for that.
        tensors = [each if isinstance(each, Tensor) else torch.as_tensor(each, device="cpu") for each in weights]
        self._core = _C.StepLoss(*_engine_and_units(model), tensors)
        self._alone_in = _listed(model) if pp_mesh is None and not tensors else []
        if pp_mesh is not None:
            self._core.span_stages(stages.engine_for_stages(pp_mesh))

    @torch.compiler.disable
    def of(self, micro_batch: int, losses: Tensor) -> Tensor:
        """What to call backward on: this micro-batch's part of the step's loss. `losses` has one for each weight."""
        self._core.set_counted(not stages.is_finding_shapes())
        return self._core.of(micro_batch, losses)

    def value(self) -> float:
        """What to log: the whole step's loss, the same on every rank. Call it on every rank."""
        if stages.lacks_last_stage(self._alone_in):
            raise RuntimeError("isoshard: this stage of the pipeline has no loss. Give StepLoss pp_mesh on every rank.")
        return self._core.value()

    @property
    def total_weight(self) -> float:
        """By token, the step's number of valid tokens."""
        return self._core.total_weight


class ExpertLosses:
    """A step's auxiliary losses for a mixture of experts: means over all its routed tokens, on all ranks.

    Make it on every rank, with a mask for each of that rank's micro-batches that is zero for padding. The methods take
    one layer's tensor or a list with one for each layer, which they average. With `pp_mesh`, the values to log are sums
    over a pipeline's stages.
    """

    def __init__(self, model: Models, masks: Iterable[Tensor], *, pp_mesh: DeviceMesh | None = None) -> None:
        self._core = _C.ExpertLosses(*_engine_and_units(model), list(masks))
        if pp_mesh is not None:
            self._core.span_stages(stages.engine_for_stages(pp_mesh))

    @torch.compiler.disable
    def load_balancing(
        self, micro_batch: int, logits: Tensor | Sequence[Tensor], choices: Tensor | Sequence[Tensor]
    ) -> Tensor:
        """This micro-batch's part of the load-balancing loss, which is 1 for an even load. Call it on every rank.

        `logits` is [tokens..., experts], and `choices` is [tokens..., k]. Each expert's share of the choices is taken
        over the micro-batches that the ranks are running now: under gradient accumulation, not over the whole step.
        """
        if dealer.switch is not None:
            cause = "the load-balancing loss shares its statistics between the micro-batches that run at once"
            dealer.switch.object_to(cause, "Compute it from each micro-batch's own tokens.")
        self._core.set_counted(not stages.is_finding_shapes())
        return self._core.load_balancing(micro_batch, _layers(logits), _layers(choices))

    @torch.compiler.disable
    def router_z(self, micro_batch: int, logits: Tensor | Sequence[Tensor]) -> Tensor:
        """This micro-batch's part of the mean of logsumexp(logits) squared."""
        self._core.set_counted(not stages.is_finding_shapes())
        return self._core.router_z(micro_batch, _layers(logits))

    def load_balancing_value(self) -> float:
        """The whole step's, to log. Call it on every rank."""
        return self._core.load_balancing_value()

    def router_z_value(self) -> float:
        """The whole step's, to log. Call it on every rank."""
        return self._core.router_z_value()


def _layers(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _listed(model: Models) -> list[nn.Module]:
    return list(model) if isinstance(model, list | tuple) else [cast(nn.Module, model)]


def _engine_and_units(model: Models) -> tuple[_C.Engine, list[_C.Unit]]:
    units = named_units(*_listed(model))
    stock = [module for part in _listed(model) for module in stock_fsdp_modules(part)]
    if not all(map(stock_fsdp_sums, stock)):
        raise RuntimeError(
            "isoshard: this FSDP2 model averages its gradients, and this loss is already divided by the global count. "
            "Call isoshard.set_gradient_reduce_sum(model) after wrapping."
        )
    if units:
        return next(iter(units)).engine, [group.core for unit in units for group in unit.groups]
    for module in stock:
        for group in stock_fsdp_groups(module):
            return engine_for(group.mesh_info.mesh), []
    raise ValueError(
        f"isoshard: this {type(model).__name__} has no unit to sum its gradients over ranks. Wrap it with fully_shard "
        "or replicate, then call isoshard.set_gradient_reduce_sum(model)."
    )
