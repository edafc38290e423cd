"""A model's tensors as `save_pretrained` would write them. Its files need not have the names of its `state_dict`."""

import functools
import importlib.util
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch.pytrees import map_tensors, tensors_in
from . import skeletons, transformers_weights
from .files import Box, Source
from .matching import in_natural_order
from .stored import Stored


def skeleton_of(stored: Stored, dtype: torch.dtype | None = None, *, limits_memory: bool = True) -> Any:
    """The model on the meta device. `None` if its class is not one of transformers' own."""
    config, named = stored.config, stored.origin.architecture
    # A checkpoint of ours names the class whenever transformers has it.
    if config is None or (named is None and stored.has_origin):
        return None
    try:
        if importlib.util.find_spec("transformers") is None:
            raise ValueError("transformers is not installed")
        kind = skeletons.class_named(named) if named else skeletons.class_for(config)
        if kind is None and named:
            raise ValueError(f"transformers has no {named}")
        return kind and skeletons.build(kind, config, dtype, len(stored.tensors), limits_memory=limits_memory)
    except (ImportError, ValueError) as error:
        if named is None and "auto_map" in config:  # It is for code on the hub, which has a class of the same name.
            return None
        raise RuntimeError(
            f"isoshard: the model in {stored.path} cannot be built ({error}), and only it knows its tensors' names in "
            "a file. Install the transformers that trained it."
        ) from error


def cast(tensors: dict[str, Source], dtype: torch.dtype, skeleton: Any, has_file_names: bool) -> dict[str, Source]:
    """As `from_pretrained` would with that `dtype`. The skeleton, if there is one, was built with it."""
    blanks = {} if skeleton is None else skeleton.state_dict()
    conversions = transformers_weights.Conversions(skeleton if has_file_names else None)

    def dtype_of(key: str) -> torch.dtype:
        name = conversions.rename(key)[0]
        names = (name, f"{getattr(skeleton, 'base_model_prefix', '')}.{name}", key)
        name = next((each for each in names if each in blanks), name)
        is_wide = name in blanks and blanks[name].dtype == torch.float32 and dtype.itemsize < 4
        return torch.float32 if is_wide or transformers_weights.keeps_fp32(skeleton, name, dtype) else dtype

    return {
        name: source.to(dtype_of(name)) if source.dtype.is_floating_point and source.dtype.itemsize > 1 else source
        for name, source in tensors.items()
    }


def with_file_names(tensors: dict[str, Source], skeleton: Any, original: Collection[str] | None) -> dict[str, Source]:
    """`original` has the names in the files that the model was loaded from, if they are known."""
    if original is not None:
        transformers_weights.Conversions(skeleton).note_loaded(sorted(original, key=in_natural_order))
    try:
        return _deferred(functools.partial(transformers_weights.in_saved_form, skeleton), tensors)
    except Exception as error:
        raise RuntimeError(
            f"isoshard: transformers cannot give this {type(skeleton).__name__} the names that its files have "
            f"({error!r}). Fill it in one process with isoshard.load, and call its save_pretrained."
        ) from error


def _deferred(convert: Callable[[dict[str, Tensor]], dict[str, Tensor]], given: dict[str, Source]) -> dict[str, Source]:
    """Runs `convert` without reading a tensor, so that each result can be computed alone.

    It gets tensors on the meta device, and must not write to one in place. Its torch calls are recorded, and repeated
    when a result is read.
    """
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
