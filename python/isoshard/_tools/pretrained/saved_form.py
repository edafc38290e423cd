"""A model's tensors as `save_pretrained` would write them. Its files need not have the names of its `state_dict`."""

import functools
import importlib.util
from collections.abc import Collection
from typing import Any

import torch

from . import skeletons, transformers_weights
from .deferring import deferred
from .files import Source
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
        return deferred(functools.partial(transformers_weights.in_saved_form, skeleton), tensors)
    except Exception as error:
        raise RuntimeError(
            f"isoshard: transformers cannot give this {type(skeleton).__name__} the names that its files have "
            f"({error!r}). Fill it in one process with isoshard.load, and call its save_pretrained."
        ) from error
