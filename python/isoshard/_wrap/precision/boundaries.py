"""Casts activations where two compute dtypes meet, in a model that has overrides.

Only operators that would raise on mixed dtypes are touched. Whatever plain PyTorch can run keeps its bits.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._torch.internals import active_function_modes

_ATTRIBUTE = "_isoshard_boundaries"


def _operators(*names: str) -> set[Callable[..., Any]]:
    return {getattr(home, name) for name in names for home in (torch, F, Tensor) if hasattr(home, name)}


_PRODUCTS = _operators(
    *("linear", "bilinear", "prelu", "multi_head_attention_forward", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm", "einsum"),
    *("tensordot", "grouped_mm", "_grouped_mm"),
)
_WRITES = _operators(
    *("index_add", "index_add_", "index_put", "index_put_", "index_copy", "index_copy_", "__setitem__"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "masked_scatter", "masked_scatter_"),
)
_NORMS = {F.layer_norm, F.group_norm, F.batch_norm, F.instance_norm}


def install(modules: Iterable[nn.Module]) -> None:
    """Each module turns the casts on, not just the outermost, since checkpointing may run any of them alone."""
    for module in modules:
        if _ATTRIBUTE not in vars(module):
            vars(module)[_ATTRIBUTE] = True
            module.forward = functools.update_wrapper(functools.partial(_forward, module.forward), module.forward)


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(mode, _BoundaryMode) for mode in active_function_modes()):
        return forward(*args, **kwargs)
    with _BoundaryMode():
        return forward(*args, **kwargs)


class _BoundaryMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS and func not in _WRITES and func not in _NORMS:
            return func(*args, **kwargs)
        groups = [value if isinstance(value, (list, tuple)) else [value] for value in (*args, *kwargs.values())]
        operands = [value for group in groups for value in group if _is_castable(value)]
        if func is F.scaled_dot_product_attention:
            operands = operands[:3]  # An fp32 mask goes with any dtype.
        if all(tensor.dtype == operands[0].dtype for tensor in operands):
            return func(*args, **kwargs)

        if (out := kwargs.get("out")) is not None:
            # It is no operand, and a cast of it would take the result.
            others = {name: value for name, value in kwargs.items() if name != "out"}
            result = self.__torch_function__(func, types, args, others)
            return out.resize_(result.shape).copy_(result)
        if func in _NORMS:
            return _normalise(func, operands, args, kwargs)
        if func in _WRITES:
            return _call_in(operands[0].dtype, func, args, kwargs)
        if torch.is_autocast_enabled(operands[0].device.type):
            return func(*args, **kwargs)
        return _call_in(_dtype_of_product(operands), func, args, kwargs)


def _is_castable(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1


def _call_in(
    dtype: torch.dtype,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    except_for: Tensor | None = None,
    updated: Sequence[Any] = (),
) -> Any:
    """`updated` are the arguments that `func` changes in place."""
    casts = [(tensor, tensor.to(dtype)) for tensor in updated if _is_castable(tensor) and tensor.dtype != dtype]

    # Simple enough for the compiler to trace, which `map_tensors` is not.
    def cast(value: Any) -> Any:
        if isinstance(value, (list, tuple)) and any(_is_castable(item) for item in value):
            return [cast(item) for item in value]
        for tensor, its_cast in casts:
            if value is tensor:
                return its_cast
        return value.to(dtype) if _is_castable(value) and value is not except_for else value

    result = func(*[cast(value) for value in args], **{name: cast(value) for name, value in kwargs.items()})
    for tensor, its_cast in casts:
        tensor.copy_(its_cast)
    return result


def _dtype_of_product(operands: list[Tensor]) -> torch.dtype:
    """The weight's compute dtype. With no weight among the operands, the widest."""
    for tensor in operands:
        if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
            return tensor.dtype
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in operands])


def _normalise(func: Callable[..., Any], operands: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Computes in the widest dtype of the norm's own tensors, and returns the input's dtype."""
    activation, *own = operands
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in own])
    takes_narrow_input = dtype == torch.float32 and (activation.is_cpu or func in (F.batch_norm, F.instance_norm))
    keeps_input = takes_narrow_input and activation.element_size() == 2
    if not activation.is_cpu and torch.is_autocast_enabled(activation.device.type):
        return func(*args, **kwargs)
    statistics = []
    if func in (F.batch_norm, F.instance_norm):
        statistics = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return _call_in(dtype, func, args, kwargs, activation if keeps_input else None, statistics).to(activation.dtype)
