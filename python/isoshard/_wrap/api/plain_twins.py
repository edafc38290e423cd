"""A replicated module as it would be without isoshard, for pickling and for TorchScript."""

import functools
from typing import Any

from torch import nn

from ..._torch.internals import child_slots, hook_tables

_PREFIX = "_isoshard"


def plain_twin(module: nn.Module, twins: dict[nn.Module, nn.Module] | None = None) -> nn.Module:
    """It shares the module's tensors, and names nothing of isoshard's."""
    twins = {} if twins is None else twins
    if module in twins:
        return twins[module]
    twin = twins[module] = object.__new__(getattr(type(module), "_isoshard_plain_class", type(module)))
    members = vars(twin)
    members.update((name, _without_ours(value)) for name, value in vars(module).items() if not name.startswith(_PREFIX))
    for name, value in [*members.items()]:
        # These are bound to the module, and the twin's class has them.
        if getattr(value, "__self__", None) is module and value.__func__ is getattr(type(twin), name, None):
            del members[name]
    for name, hooks in hook_tables(module).items():
        members[name] = type(hooks)((key, hook) for key, hook in hooks.items() if not _is_ours(hook))
    children = child_slots(module).items()
    members["_modules"] = {name: None if child is None else plain_twin(child, twins) for name, child in children}
    return twin


def _is_ours(function: Any) -> bool:
    return str(getattr(getattr(function, "hook", function), "__module__", "")).startswith("isoshard.")


def _without_ours(value: Any) -> Any:
    while isinstance(value, functools.partial) and _is_ours(value.func):
        value = value.__wrapped__  # type: ignore[attr-defined]
    return value
