"""Chooses the dtype in which an embedding module sums its gradient, and leaves its forward as it is.

The engine widens eager `F.embedding` calls in its own units by editing the autograd graph. This file covers what it
cannot see or edit: compiled code, `F.embedding_bag`, and stock models. There the lookup runs twice, once in the
table for its value and once in a twin of the wanted dtype for its gradient. The compiler drops the twin's forward.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import _C
from ..._torch.internals import in_transform, is_wrapper, parameter_slots

_ATTRIBUTE = "_isoshard_lookups"


@dataclass
class Lookups:
    dtype: torch.dtype = torch.float32

    # Set for a table in one of our units. A sink's gradient joins its table's fp32 sum without being rounded.
    unit: _C.Unit | None = None
    sinks: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def __reduce__(self) -> tuple[type, tuple[torch.dtype]]:
        """A copy of the table is not in its unit."""
        return Lookups, (self.dtype,)


def is_table(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag))


def intercept(module: nn.Module) -> Lookups:
    if _ATTRIBUTE not in vars(module):
        vars(module)[_ATTRIBUTE] = Lookups()
        forward = functools.partial(_forward, module.forward, vars(module)[_ATTRIBUTE])
        module.forward = functools.update_wrapper(forward, module.forward)
    return vars(module)[_ATTRIBUTE]


def connect(module: nn.Module, unit: _C.Unit) -> None:
    """Call it while the unit is gathered."""
    lookups = intercept(module)
    lookups.unit = unit
    lookups.sinks = []
    for table in parameter_slots(module).values():
        if table is None or table.element_size() != 2 or is_wrapper(table):
            continue
        if (sink := unit.lookup_sink(table)) is not None:
            lookups.sinks.append((table, sink))


def _forward(forward: Callable[..., Any], lookups: Lookups, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled() or in_transform():
        return forward(*args, **kwargs)
    with _LookupMode(lookups):
        return forward(*args, **kwargs)


class _LookupMode(TorchFunctionMode):
    def __init__(self, lookups: Lookups) -> None:
        super().__init__()
        self.lookups = lookups

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.embedding and func is not F.embedding_bag:
            return func(*args, **kwargs)
        options = {**dict(zip(("input", "weight"), args, strict=False)), **kwargs}
        indices, table = options.pop("input"), options.pop("weight")
        if not table.requires_grad:
            return func(*args, **kwargs)
        return _look_up(self.lookups, func, indices, table, *args[2:], **options)


def _look_up(
    lookups: Lookups, func: Callable[..., Tensor], indices: Tensor, table: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    is_narrow = table.element_size() == 2
    if lookups.dtype == torch.bfloat16:
        if is_narrow:
            # The engine widens only lookups that read a parameter directly.
            return func(indices, table.view_as(table), *args, **kwargs)
        twin = _Narrow.apply(table)
    elif lookups.unit is not None and func is F.embedding and not torch.compiler.is_compiling() and table.is_leaf:
        rows = func(indices, table, *args, **kwargs)
        if lookups.unit.widen_lookup(rows) or not is_narrow:
            return rows
        twin = table.float()
    elif is_narrow:
        twin = table.float()
        for known, sink in lookups.sinks:
            if known is table:
                twin = table.detach().float() + sink
    else:
        return func(indices, table, *args, **kwargs)

    def for_twin(value: Any) -> Any:
        """Per-sample weights must have the table's dtype, and take their own gradient from the real lookup."""
        return value.detach().to(twin.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    rows = func(indices, table.detach(), *args, **kwargs)
    twin_rows = func(indices, twin, *[for_twin(arg) for arg in args], **{k: for_twin(v) for k, v in kwargs.items()})
    return _Graft.apply(rows, twin_rows)


class _Graft(torch.autograd.Function):
    """Has the value of `rows`, and gives its gradient to `twin_rows` as well."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, twin_rows: Tensor) -> Tensor:
        ctx.twin_dtype = twin_rows.dtype
        return rows.clone()  # The caller may change it in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.to(ctx.twin_dtype)


class _Narrow(torch.autograd.Function):
    """A cast to bf16 whose gradient really is bf16. The compiler would drop a plain cast's rounding."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return table.to(torch.bfloat16)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if gradient.is_sparse:
            return gradient.float()
        return (gradient.view(torch.int16).to(torch.int32) << 16).view(torch.float32)
