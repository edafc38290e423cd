"""`initialize`."""

import inspect
import operator
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._torch.internals import convert_tensors, own_reset
from .._wrap.parameters import buffers, unset
from .._wrap.runtime.model import named_units
from .._wrap.runtime.ranks import Ranks
from .._wrap.shards import filling
from . import seeds

Module = TypeVar("Module", bound=nn.Module)


def initialize(model: Module, init: Callable[..., object] | None = None, *, seed: int) -> Module:
    """Gives a wrapped model that was built on the meta device its memory and its first weights. Call it on every rank.

    Each module's `reset_parameters` runs, children first, and then the model's `init_weights` if it has one. `init`
    takes the place of the second. It is called with each module, as by `Module.apply`, or once if it takes no argument.

    The weights depend on `seed`, and not on the ranks or the wrapping. A rank holds one whole parameter at a time.
    """
    units = list(named_units(model))
    if not units:
        raise ValueError(f"isoshard: initialize found no unit in this {type(model).__name__}. Wrap it first.")
    ranks = Ranks.holding(model, "initialize")
    if len(given := set(ranks.each(lambda: _checked(model, seed)))) > 1:
        raise RuntimeError(f"isoshard: initialize got the seeds {sorted(given)}. Give every rank the same.")
    device = units[0].placing.cut.device
    empty_buffers = {name for name, _ in model.named_buffers() if _is_empty(model, name)}
    convert_tensors(model, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
    for unit in units:
        unit.take_parameters()

    with torch.no_grad():
        for tensor in _to_fill(model, empty_buffers).values():
            unset.mark(tensor)
        with seeds.seeded(operator.index(seed)), filling.exactly():
            model.apply(_reset)
            _run(init, model)
    ranks.each(lambda: _require_filled(_to_fill(model, empty_buffers)))
    for unit in units:
        unit.core.note_loaded()
    return model


def _checked(model: nn.Module, seed: int) -> int:
    kinds = {parameter.is_meta: name for name, parameter in model.named_parameters()}
    if len(kinds) == 2:
        raise RuntimeError(
            f"'{kinds[True]}' is on the meta device and '{kinds[False]}' has values, which initialize would overwrite. "
            "Build the whole model on the meta device, and load weights afterwards."
        )
    return operator.index(seed)


def _is_empty(model: nn.Module, name: str) -> bool:
    path, _, attribute = name.rpartition(".")
    return buffers.is_uninitialised(model.get_submodule(path), attribute)


def _to_fill(model: nn.Module, empty_buffers: set[str]) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | {name: b for name, b in model.named_buffers() if name in empty_buffers}


def _reset(module: nn.Module) -> None:
    # `transformers` skips what has this mark, which it also leaves on a meta model.
    for holder in (module, *module.parameters(recurse=False), *module.buffers(recurse=False)):
        vars(holder).pop("_is_hf_initialized", None)
    if callable(reset := own_reset(module)):
        reset()


def _run(init: Callable[..., object] | None, model: nn.Module) -> None:
    if init is None:
        if callable(init_weights := getattr(model, "init_weights", None)):
            init_weights()
        return
    try:
        inspect.signature(init).bind()
    except TypeError:
        model.apply(init)  # type: ignore[arg-type]
    else:
        init()


def _require_filled(tensors: dict[str, Tensor]) -> None:
    if empty := [name for name, tensor in tensors.items() if unset.is_marked(tensor)]:
        raise RuntimeError(
            f"nothing has initialised '{empty[0]}'{f' and {len(empty) - 1} more' if len(empty) > 1 else ''}. Give its "
            "module a reset_parameters method, or pass an init that fills it."
        )
