"""AdamW and gradient clipping whose results do not depend on how parameters are cut into shards."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from .. import _C
from .._torch.internals import distribute_like, is_fake, local_of
from .._wrap.parameters.gradients import placed_gradient
from .._wrap.parameters.stand_ins import stored_for
from .._wrap.runtime import listeners, stages
from .._wrap.runtime.engines import engine_for
from .._wrap.runtime.handles import finish_reductions


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` in one vectorised pass over each shard, with the same arguments and `state_dict`.

    `capturable` keeps the step counts on the parameters' device, as a CUDA graph needs. `foreach` and `fused` choose
    among torch's implementations, and have nothing to choose here.
    """

    grad_norm: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _require_supported({"differentiable": differentiable})
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, capturable=capturable)

    @torch.compiler.disable
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        max_norm: float | None = None,
        pp_mesh: DeviceMesh | None = None,
    ) -> Any:
        """With `max_norm`, the weights get the same bits as after `clip_grad_norm_`, in one pass less over memory.

        The gradients themselves then stay unclipped, and their norm is left in `grad_norm`.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            _require_supported(group)
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._require_fit_for_capture(group)
        scale = None
        if max_norm is not None:
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            self.grad_norm, scale = _clip(parameters, _Clipping(max_norm, in_place=False), pp_mesh)
        for group in self.param_groups:
            pairs = [(p, gradient) for p in group["params"] if (gradient := placed_gradient(p)) is not None]
            rows = [self._tensors_of(p, gradient, group) for p, gradient in pairs]
            if rows and is_fake(rows[0][0]):
                continue
            lr = group["lr"] if isinstance(group["lr"], Tensor) else float(group["lr"])
            beta1, beta2 = map(float, group["betas"])
            _C.adamw_step(rows, lr, beta1, beta2, group["eps"], group["weight_decay"], group["maximize"], scale)
            # The update has moved only the counters of the local tensors.
            torch.autograd.graph.increment_version([p for p, _ in pairs if isinstance(p, DTensor)])
        return loss

    def _require_fit_for_capture(self, group: dict[str, Any]) -> None:
        """Each replay would repeat one step count, or start the moments from zero again."""
        has_state = all(self.state.get(p) for p in group["params"] if p.grad is not None)
        if not group["capturable"] or not has_state:
            raise RuntimeError(
                "isoshard: a CUDA graph cannot capture this AdamW step. Make the optimizer with capturable=True, and "
                "take a step before capturing one."
            )

    def _tensors_of(
        self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        state, values = self.state[parameter], local_of(parameter)
        if not state:
            state.update(
                initial_adam_state(parameter, group["amsgrad"], values.device if group["capturable"] else "cpu")
            )
        largest = local_of(state["max_exp_avg_sq"]) if group["amsgrad"] else None
        return (
            values,
            local_of(gradient),
            state["step"],
            local_of(state["exp_avg"]),
            local_of(state["exp_avg_sq"]),
            largest,
        )


def initial_adam_state(parameter: Tensor, amsgrad: bool, count_device: torch.device | str = "cpu") -> dict[str, Tensor]:
    names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if amsgrad else ["exp_avg", "exp_avg_sq"]
    moments = {name: distribute_like(torch.zeros_like(local_of(parameter)), parameter) for name in names}
    return {"step": torch.zeros((), dtype=torch.float32, device=count_device), **moments}


def _require_supported(options: dict[str, Any]) -> None:
    if options["differentiable"]:
        raise NotImplementedError(
            "isoshard: AdamW does not support differentiable=True. Use torch.optim.AdamW for that."
        )


@torch.compiler.disable
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    pp_mesh: DeviceMesh | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, from an exact sum. Call it on every rank.

    Returns the norm before clipping as a plain tensor, the same on every rank. `foreach` has nothing to choose here.
    Given all that a rank trains in one of torch's pipelines, the norm spans the stages. For other
    pipelines, pass `pp_mesh`.
    """
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    for listener in listeners.of_models:
        listener.before_gradients_change()
    return _clip(tensors, _Clipping(max_norm, norm_type, error_if_nonfinite), pp_mesh)[0]


@torch.compiler.disable
def total_norm(tensors: Iterable[Tensor], norm_type: float, error_if_nonfinite: bool) -> Tensor:
    """`torch.nn.utils.get_total_norm`, from an exact sum."""
    pairs = ((tensor, tensor.detach()) for tensor in map(_with_partial_sums_added, tensors))
    return _queue_clipping(pairs, _Clipping(math.inf, norm_type, error_if_nonfinite, in_place=False), None)[0]


def _with_partial_sums_added(tensor: Tensor) -> Tensor:
    is_partial = isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements)
    return tensor.full_tensor() if is_partial else tensor  # type: ignore[attr-defined]


class _Clipping(NamedTuple):
    max_norm: float
    norm_type: float = 2.0
    error_if_nonfinite: bool = False
    in_place: bool = True


def _clip(tensors: Iterable[Tensor], options: _Clipping, pp_mesh: DeviceMesh | None) -> tuple[Tensor, Tensor | None]:
    finish_reductions()
    parameters = dict.fromkeys(map(stored_for, tensors))
    across = stages.engine_across(parameters) if pp_mesh is None else stages.engine_for_stages(pp_mesh)
    return _queue_clipping(((parameter, placed_gradient(parameter)) for parameter in parameters), options, across)


def _queue_clipping(
    pairs: Iterable[tuple[Tensor, Tensor | None]], options: _Clipping, across_stages: _C.Engine | None
) -> tuple[Tensor, Tensor | None]:
    """For parameters with their gradients: the norm, and the scale that clips by it. The host waits for neither."""
    # By the ranks that they are sharded over. A rank with no gradients still takes part.
    groups: dict[tuple[DeviceMesh, tuple[int, ...]] | None, list[Tensor]] = {}
    for parameter, gradient in pairs:
        shards = groups.setdefault(_sharded_over(parameter if gradient is None else gradient), [])
        if gradient is not None:
            if gradient.is_sparse:
                raise NotImplementedError("isoshard: clip_grad_norm_ does not support sparse gradients.")
            shards.append(local_of(gradient))
    if fake := next((shards for shards in groups.values() if shards and is_fake(shards[0])), None):
        return fake[0].new_empty((), dtype=torch.float32), None
    engines = [(shards, None if over is None else engine_for(*over)) for over, shards in groups.items()]
    max_norm, norm_type, error_if_nonfinite, in_place = options
    wide, scale, narrow = _C.queue_clipping(
        engines, float(max_norm), float(norm_type), error_if_nonfinite, in_place, across_stages
    )

    gradients = [gradient for shards in groups.values() for gradient in shards]
    norm = wide if any(gradient.dtype == torch.float64 for gradient in gradients) else narrow
    return norm.to(gradients[0].device, non_blocking=norm.is_cpu) if gradients else norm, scale


def _sharded_over(tensor: Tensor) -> tuple[DeviceMesh, tuple[int, ...]] | None:
    """A mesh and some of its dimensions, or `None` if every rank has all of the tensor."""
    if not isinstance(tensor, DTensor):
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise NotImplementedError(f"isoshard: clip_grad_norm_ cannot take {tensor.placements}. Use torch's.")
    dims = tuple(dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate())
    return (tensor.device_mesh, dims) if dims else None
