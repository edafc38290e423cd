"""Keeps a model from computing with memory that `to_empty` gave it, and that nothing has filled since."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..._torch.patching import around
from ..parameters import buffers, local_draws
from ..parameters.slots import plain_name, walk
from .engines import share_json
from .unit import Unit, is_wrapped, unit_of


def watch(note: Callable[[nn.Module, set[nn.Module]], None]) -> None:
    """`note` hears of each call, with the modules that it emptied."""

    @around(nn.Module, "to_empty")
    def _(to_empty: Callable[..., nn.Module], module: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
        result = to_empty(module, device=device, recurse=recurse)
        emptied = list(module.modules()) if recurse else [module]
        buffers.note_emptied(emptied)
        local_draws.watch(emptied)
        note(module, set(emptied))
        return result


def require_filled(root: Unit, outer: nn.Module | None, *, is_alone: bool) -> None:
    """Collective, unless `is_alone`. `outer` is an unwrapped module around the root, which was emptied with it."""

    def is_elsewhere(module: nn.Module) -> bool:
        """Other models under `outer` have first forwards of their own."""
        return is_wrapped(module) and getattr(unit_of(module), "model", None) is not root.model

    tops = root.modules if outer is None else [*root.modules, outer]
    named = {module: prefix for top in tops for prefix, module in walk(top, is_elsewhere)}
    empty = [
        plain_name(prefix + name)
        for module, prefix in named.items()
        for name, _ in buffers.own_tensors(module)
        if buffers.was_emptied(module) and buffers.is_uninitialised(module, name)
    ]
    own: list[Any] = [empty[:1], len(empty), local_draws.describe(named)]
    reports = [own] if is_alone else share_json(root.engine, "the check for empty tensors", own)
    label = root.label if outer is None else type(outer).__name__
    for rank, (first, count, _) in enumerate(reports):
        if count:
            more, where = f" (and {count - 1} more)" if count > 1 else "", f" on rank {rank}" if rank else ""
            raise RuntimeError(
                f"isoshard: '{first[0]}'{more} of '{label}' still holds what to_empty left in it{where}. Fill all of "
                "it before the first forward: in its module's reset_parameters, or from a checkpoint that has it."
            )
    if name := local_draws.find_repeated([draws for *_, draws in reports]):
        raise RuntimeError(
            f"isoshard: ranks filled their shards of '{name}' of '{label}' with the same random numbers, so its rows "
            "repeat. Fill the parameter itself, and not its to_local(), or call isoshard.initialize(model, seed=...)."
        )
    buffers.forget(named)
    local_draws.forget(named)
