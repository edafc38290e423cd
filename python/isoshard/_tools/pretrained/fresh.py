"""First values for tensors that no file holds: rotary tables, adapters, a new head.

Initialisers run on a twin of the model whose other tensors are on the meta device, so they can spoil no weight.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.internals import child_slots, own_reset, tensor_slots, twin_of, unsaved_buffers
from ..._training import seeds
from ..._wrap.parameters.unset import is_marked, mark
from . import transformers_weights
from .adapters import Adapters


def meta_twin(model: nn.Module) -> nn.Module:
    """It has the modules' classes from before they were wrapped."""
    return twin_of(
        model,
        lambda module: getattr(module, "_isoshard_plain_class", type(module)),
        lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"),
    )


def first_values(twin: nn.Module, name: str, adapters: Adapters | None, seed: int) -> Tensor | None:
    """`adapters` is given for a tensor of theirs. The result is `None` if nothing initialises it."""
    *path, attribute = name.split(".")
    modules = [twin]
    for step in path:
        modules.append(child_slots(modules[-1])[step])  # type: ignore[arg-type]
    slots = tensor_slots(modules[-1], attribute)
    # One table may be computed from another of its module's.
    unsaved = unsaved_buffers(modules[-1])
    blanks = {
        own: slots[own] for own in (unsaved if attribute in unsaved else [attribute]) if slots.get(own) is not None
    }
    try:
        for initialise in _initialisers(modules, adapters):
            for own, blank in blanks.items():
                mark(values := torch.empty(blank.shape, dtype=blank.dtype, device="cpu"))
                slots[own] = nn.Parameter(values, False) if isinstance(blank, nn.Parameter) else values
            with seeds.seeded(seed, on_host_only=True), torch.no_grad(), torch.device("cpu"):
                initialise()
            if not slots[attribute].is_meta and not is_marked(slots[attribute], was_converted=True):
                return slots[attribute].detach()  # type: ignore[no-any-return]
    finally:
        slots.update(blanks)
    return None


def _initialisers(modules: list[Any], adapters: Adapters | None) -> Iterator[Callable[[], object]]:
    """From the tensor's own module outwards."""
    for depth, module in reversed(list(enumerate(modules))):
        if adapters is not None:
            yield lambda: adapters.start(module)  # noqa: B023
            continue
        owner = next(filter(transformers_weights.is_transformer, reversed(modules[: depth + 1])), None)
        if owner is not None:
            yield lambda: transformers_weights.initialise(owner, module)  # noqa: B023
        for method in (own_reset(module), None if owner else getattr(module, "init_weights", None)):
            if callable(method) and _takes_no_argument(method):
                yield method


def _takes_no_argument(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True
