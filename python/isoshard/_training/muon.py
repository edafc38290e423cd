"""Muon, whose result does not depend on how parameters are cut into shards."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim.optimizer import Optimizer, ParamsT

from .. import _C
from .._torch.internals import distribute_like, is_fake, local_of
from .._wrap.parameters.gradients import placed_gradient
from .._wrap.parameters.shards import placed_like
from .._wrap.runtime.engines import engine_for, own_engine
from .._wrap.runtime.model import group_holding

MOST_ITERATIONS = 99


class Muon(Optimizer):
    """`torch.optim.Muon`, with the same arguments and `state_dict`. Call `step` on every rank.

    Each matrix goes whole to one rank, which orthogonalises it and returns the shards. A parameter of three dimensions
    is a stack of matrices, as a layer's experts are.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        options |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _options_of(self.param_groups[-1])
            for parameter in self.param_groups[-1]["params"]:
                _require_matrices(parameter)
        except ValueError:
            self.param_groups.pop()
            raise

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        return take_step(self, closure)


def take_step(optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
    """For any optimizer that has Muon's groups and state."""
    with torch.enable_grad():
        loss = None if closure is None else closure()
    _update(optimizer)
    return loss


@torch.no_grad()
def _update(optimizer: Optimizer) -> None:
    by_engine: dict[_C.Engine, list[_C.MuonTensors]] = defaultdict(list)
    gathered: list[tuple[DTensor, Tensor]] = []
    changed: list[Tensor] = []
    for group in optimizer.param_groups:
        options = _options_of(group)
        for parameter in group["params"]:
            if (gradient := placed_gradient(parameter)) is None or is_fake(parameter):
                continue
            state = optimizer.state[parameter]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = distribute_like(torch.zeros_like(local_of(gradient)), parameter)
            tensors: list[Any] = [parameter, gradient, state["momentum_buffer"]]
            if (cut := _cut_of(parameter)) is None:
                wholes = [tensor.full_tensor() for tensor in tensors]
                gathered += zip(tensors[::2], wholes[::2], strict=True)
                tensors, cut = wholes, (own_engine(), 0, 1)
            values, rows, momentum = (local_of(tensor).detach() for tensor in tensors)
            by_engine[cut[0]].append(_C.MuonTensors(values, rows, momentum, parameter.shape, *cut[1:], options))
            changed.append(parameter)
    for engine, members in by_engine.items():
        _C.muon_step(engine, members)
    for shard, whole in gathered:
        local_of(shard).copy_(local_of(placed_like(whole, shard)))
    torch.autograd.graph.increment_version(changed)


def _cut_of(parameter: Tensor) -> tuple[_C.Engine, int, int] | None:
    """The ranks that share the work, the dimension that is cut, and the number of shards.

    `None` for a cut that the engine cannot gather, as under tensor parallelism. Every rank then does the whole.
    """
    group = group_holding(parameter)
    if not isinstance(parameter, DTensor):
        return own_engine() if group is None else group.engine, 0, 1
    mesh, (*outer, last) = parameter.device_mesh, parameter.placements
    is_parallel = group is not None and group.store.placing.mesh != mesh
    if is_parallel or type(last) is not Shard or not all(placement.is_replicate() for placement in outer):
        return None
    return engine_for(mesh) if group is None else group.engine, last.dim, mesh.shape[-1]


def _require_matrices(parameter: Tensor) -> None:
    if parameter.ndim not in (2, 3) or parameter.is_complex():
        raise ValueError(
            f"isoshard: Muon updates real matrices and stacks of them, and got a {parameter.dtype} parameter of shape "
            f"{list(parameter.shape)}. Give that one to another optimizer, such as AdamW."
        )


def _options_of(group: dict[str, Any]) -> _C.MuonOptions:
    scalings, scaling = _C.MuonScaling.__members__, group["adjust_lr_fn"] or "original"
    checks = {
        "lr": (torch.as_tensor(group["lr"]).numel() == 1 and group["lr"] >= 0, "one number that is not negative"),
        "weight_decay": (group["weight_decay"] >= 0, "a number that is not negative"),
        "momentum": (group["momentum"] >= 0, "a number that is not negative"),
        "ns_coefficients": (len(group["ns_coefficients"]) == 3, "three numbers"),
        "ns_steps": (group["ns_steps"] in range(MOST_ITERATIONS + 1), f"a whole number up to {MOST_ITERATIONS}"),
        "adjust_lr_fn": (scaling in scalings, f"None or one of {', '.join(scalings)}"),
    }
    for name, (is_good, advice) in checks.items():
        if not is_good:
            raise ValueError(f"isoshard: Muon's {name} is {group[name]!r}. Use {advice}.")
    return _C.MuonOptions(
        float(group["lr"]),
        group["weight_decay"],
        group["momentum"],
        bool(group["nesterov"]),
        group["ns_coefficients"],
        group["eps"],
        group["ns_steps"],
        scalings[scaling],
    )
