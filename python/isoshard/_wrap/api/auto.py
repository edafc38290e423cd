"""`auto_shard`, and its search for a model's repeated blocks."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from ... import _C
from ..._torch.internals import no_split_classes
from ..runtime.engines import default_device_type, default_mesh
from ..runtime.unit import is_wrapped
from .modules import register_fsdp_forward_method
from .wrap import fully_shard

Module = TypeVar("Module", bound=nn.Module)


def auto_shard(model: Module, **options: Any) -> Module:
    """Calls `fully_shard` with these options on each of the model's repeated blocks, then on the model.

    Blocks that share a weight become one unit. One that shares a weight with the rest of the model stays with it.
    A parameter with too few rows for its shards, such as stacked experts, is cut along another dimension, unless you
    give a `shard_placement_fn`.
    """
    if options.get("shard_placement_fn") is None:
        options["shard_placement_fn"] = partial(_cut_evenly, options.get("mesh"))
    for unit in units_of(model):
        fully_shard(unit, **options)
    fully_shard(model, **options)
    if hasattr(model, "generate"):
        # It runs an encoder by itself, and reads weights outside any forward.
        register_fsdp_forward_method(model, "generate")
    return model


def _cut_evenly(mesh: DeviceMesh | None, parameter: nn.Parameter) -> Shard | None:
    if type(parameter) is not nn.Parameter:  # Quantized and tensor-parallel ones have cuts of their own.
        return None
    shards = (default_mesh(default_device_type()) if mesh is None else mesh).shape[-1]
    dimension = _C.even_cut_dimension(parameter.shape, shards)
    return Shard(dimension) if dimension else None


def units_of(model: nn.Module) -> list[list[nn.Module]]:
    blocks = [block for block in _find_blocks(model) if not is_wrapped(block)]
    groups = {module: [module] for module in (model, *blocks)}
    holders: dict[Tensor, list[nn.Module]] = defaultdict(list)

    def visit(module: nn.Module, holder: nn.Module) -> None:
        holder = module if module in groups else holder
        for parameter in module.parameters(recurse=False):
            holders[parameter].append(holder)
        for child in module.children():
            visit(child, holder)

    visit(model, model)
    for first, *others in holders.values():
        for other in others:
            if groups[other] is not groups[first]:
                groups[first] += groups[other]
                groups |= dict.fromkeys(groups[other], groups[first])
    units = {id(groups[block]): groups[block] for block in blocks if groups[block] is not groups[model]}
    return list(units.values())


def _find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that every rank can be counted on to call: never one of a layer's experts.

    A Hugging Face model names their classes. Elsewhere they are the members of a `ModuleList` or `Sequential` that
    share a class.
    """
    named = {name for module in model.modules() for name in no_split_classes(module)}
    is_in_container = {child for module in model.modules() if _is_container(module) for child in module.children()}
    blocks: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        classes = Counter(type(child) for child in module.children() if _has_parameters(child))
        for name, child in module.named_children():
            if "expert" in name.lower() or not _has_parameters(child):
                continue
            is_named = type(child).__name__ in named and child in is_in_container
            has_forward = type(child).forward is not nn.Module.forward
            is_repeated = _is_container(module) and classes[type(child)] > 1 and has_forward
            inner_classes = (type(inner).__name__ for inner in child.modules() if inner is not child)
            if is_named or (is_repeated and named.isdisjoint(inner_classes)):
                blocks[child] = None
            else:
                visit(child)

    visit(model)
    return list(blocks)


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
