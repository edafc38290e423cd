"""Takes whole gradients, and the facts that help to judge them, from a live model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ... import _C
from ..._checkpoints.names import unwrapped
from ..._checkpoints.storage.locations import local_path
from ..._torch.internals import is_wrapper, local_of, stock_fsdp_policy
from ..._wrap.api.controls import stock_fsdp_modules
from ..._wrap.parameters.slots import plain_name
from ..._wrap.parameters.stand_ins import stored_for
from ..._wrap.runtime.model import named_units
from ..._wrap.runtime.ranks import Ranks
from .. import hardware


@dataclass
class LiveParameter:
    stored: Tensor
    names: list[str]
    layer: str
    compute_dtype: torch.dtype | None


def whole(tensor: Tensor) -> Tensor:
    """Collective for a DTensor."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        if tensor.device_mesh.size() == 1:
            return local_of(tensor)
        return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def weight_of(parameter: LiveParameter) -> Tensor | None:
    """`None` for a frozen quantized weight, whose values only its own library can read."""
    is_opaque = parameter.stored.grad is None and is_wrapper(local_of(parameter.stored))
    return None if is_opaque else whole(parameter.stored)


def parameters_of(model: nn.Module, compute_dtype: torch.dtype | None) -> list[LiveParameter]:
    model = unwrapped(model)
    if any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise NotImplementedError(
            "isoshard: FSDP1 flattens its parameters. Save the gradients with torch.save, inside "
            "summon_full_params(model, with_grads=True)."
        )
    chosen: dict[Tensor, torch.dtype | None] = {}
    # Outermost first, so that a parameter ends with its own unit's dtype.
    for stock in stock_fsdp_modules(model):
        stock.reshard()
        assert isinstance(stock, nn.Module)
        chosen |= {p: stock_fsdp_policy(stock).param_dtype for p in stock.parameters() if isinstance(p, DTensor)}
    for unit in named_units(model):
        chosen |= unit.cast_parameters()
    found: dict[Tensor, LiveParameter] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, shown in module.named_parameters(path, recurse=False, remove_duplicate=False):
            stored = stored_for(shown)
            dtype = chosen.get(stored) or compute_dtype
            found.setdefault(stored, LiveParameter(stored, [], _layer_of(module), dtype)).names.append(plain_name(name))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                found[stored].layer = _layer_of(module)
    return list(found.values())


def _layer_of(module: nn.Module) -> str:
    """The nearest of torch's own classes, which says more than a subclass's name."""
    classes = [kind for kind in type(module).__mro__ if not hasattr(kind, "unshard") and not hasattr(kind, "no_sync")]
    own = (kind for kind in classes if kind.__module__.startswith("torch.nn.modules.") and kind is not nn.Module)
    return next(own, classes[0]).__name__


def run_of(model: nn.Module) -> _C.DumpedRun:
    modules = list(model.modules())
    wrappers = {
        "isoshard": named_units(model),
        "fsdp2": stock_fsdp_modules(model),
        "ddp": any(isinstance(module, DistributedDataParallel) for module in modules),
    }
    wrapper = next((name for name, is_used in wrappers.items() if is_used), "plain")
    sizes = [p.device_mesh.size() for p in map(stored_for, model.parameters()) if isinstance(p, DTensor)]
    ranks = max(sizes, default=dist.get_world_size() if dist.is_initialized() and wrapper != "plain" else 1)
    # Offloaded parameters lie on the host, and their mesh says where they compute.
    kinds = {p.device_mesh.device_type if isinstance(p, DTensor) else p.device.type for p in model.parameters()}
    facts = hardware.facts_of(torch.device(min(kinds - {"cpu"}, default="cpu")))
    layers = sorted({_layer_of(module) for module in modules})
    return _C.DumpedRun(ranks, wrapper, layers, facts, torch.__version__.partition("+")[0])


@torch.compiler.disable
def dump_gradients(model: nn.Module, path: str | os.PathLike[str], *, compute_dtype: torch.dtype | None = None) -> None:
    """Writes the model's whole gradients for `isoshard compare`. Call it after the backward.

    For a sharded model, call it on every rank, and the first writes. Any other model needs no other rank, and whoever
    calls it writes. It replaces an earlier dump, and no other file. Autocast leaves no trace on a model:
    `compute_dtype` records it, and spares `compare` a guess.
    """
    parameters = parameters_of(model, compute_dtype)
    is_sharded = any(isinstance(parameter.stored, DTensor) for parameter in parameters)
    ranks = Ranks.holding(model, "a dump of gradients") if is_sharded else Ranks()
    for other in (having := ranks.each(lambda: {p.names[0] for p in parameters if p.stored.grad is not None})):
        if other != having[0]:
            raise RuntimeError(
                f"isoshard: only some ranks have a gradient for '{min(other ^ having[0])}', so it has no whole. "
                "Use it in every rank's forward."
            )
    file, run = ranks.first(lambda: str(local_path(path))), run_of(model)
    dump: _C.GradientDump | None = None
    failure: RuntimeError | None = None

    def write(method: Callable[..., None], *arguments: object) -> None:
        """Holds back an error, since the other ranks go on gathering."""
        nonlocal dump, failure
        if ranks.rank == 0 and failure is None:
            try:
                method(dump := dump or _C.GradientDump(file, run), *arguments)
            except RuntimeError as error:
                dump, failure = None, RuntimeError(str(error))

    def raise_failure() -> None:
        if failure is not None:
            raise failure

    for parameter in parameters:
        gradient = parameter.stored.grad
        dtypes = (parameter.compute_dtype, None if gradient is None else gradient.dtype)
        write(_C.GradientDump.describe, parameter.names, parameter.layer, *dtypes, weight_of(parameter))
    for parameter in parameters:
        if parameter.stored.grad is not None:
            write(_C.GradientDump.write, parameter.names[0], whole(parameter.stored.grad))
    write(_C.GradientDump.finish)
    ranks.each(raise_failure)
