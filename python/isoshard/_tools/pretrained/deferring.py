"""Runs a function of a whole model's tensors without reading them, so that each result can be computed alone.

The function gets tensors on the meta device. Its torch calls are recorded, and repeated when a result is read.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch.pytrees import map_tensors, tensors_in
from .files import Box, Source


def deferred(convert: Callable[[dict[str, Tensor]], dict[str, Tensor]], given: dict[str, Source]) -> dict[str, Source]:
    """`convert` must not write to a tensor in place."""
    blanks = {name: torch.empty(source.shape, dtype=source.dtype, device="meta") for name, source in given.items()}
    sources = {blanks[name]: source for name, source in given.items()}
    with _Recording(sources) as recording:
        results = convert(blanks)
    return {
        name: sources.get(blank) or Source(blank.shape, blank.dtype, functools.partial(recording.read, blank))
        for name, blank in results.items()
    }


@dataclass(eq=False)
class _Call:
    function: Callable[..., Any]
    arguments: Any  # The positional ones, and those by keyword.
    results: list[Tensor]


class _Recording(TorchFunctionMode):
    def __init__(self, sources: dict[Tensor, Source]) -> None:
        super().__init__()
        self._sources = sources
        self._calls: dict[Tensor, _Call] = {}  # By each of their results.
        self._values: dict[Tensor, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = function.__name__, function(*args, **kwargs or {})
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise NotImplementedError(f"{name} writes in place")
        # Results must differ from the arguments, which `contiguous` may hand back.
        result = map_tensors(lambda tensor: tensor.detach() if tensor.is_meta else tensor, result)
        call = _Call(function, (args, kwargs or {}), tensors_in(result))
        self._calls |= {tensor: call for tensor in call.results if tensor.is_meta}
        return result

    def read(self, blank: Tensor, box: Box) -> Tensor:
        # Neighbours share their work, as the experts that one tensor is cut into do.
        if self._values.keys().isdisjoint(self._sources_of(blank)):
            self._values.clear()
        return self._value_of(blank)[box].clone()

    def _sources_of(self, blank: Tensor) -> list[Tensor]:
        if (call := self._calls.get(blank)) is None:
            return [blank]
        return [source for argument in tensors_in(call.arguments) for source in self._sources_of(argument)]

    def _value_of(self, blank: Tensor) -> Tensor:
        if blank not in self._values and blank in self._sources:
            self._values[blank] = self._sources[blank].whole()
        elif blank not in self._values and (call := self._calls.get(blank)):
            args, kwargs = map_tensors(self._value_of, call.arguments)
            self._values.update(zip(call.results, tensors_in(call.function(*args, **kwargs)), strict=True))
        return self._values.get(blank, blank)
