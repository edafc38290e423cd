"""Buffers that no `state_dict` has, such as rotary tables. A model from the meta device has only garbage in them.

They are saved beside the model. A load restores those that it knows to be uninitialised, and leaves the others, since a
user may have changed one on purpose.
"""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from .._torch.internals import is_wrapper, unsaved_buffers
from .._wrap.parameters.buffers import is_uninitialised
from .names import Models
from .reader import Reader

SECTION = "isoshard_buffers"

# A larger one is probably a cache.
_MOST_BYTES = 64 << 20


def _buffers_of(models: Models) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with its name, and whether it is uninitialised."""
    for place, root in enumerate(models.modules):
        for path, module in root.named_modules():
            for name, buffer in sorted(unsaved_buffers(module).items()):
                if buffer.layout == torch.strided and not is_wrapper(buffer) and buffer.numel():
                    yield models.qualified(place, f"{path}.{name}"), buffer, is_uninitialised(module, name)


def to_save(models: Models) -> dict[str, Tensor]:
    return {name: b.detach() for name, b, is_empty in _buffers_of(models) if not is_empty and b.nbytes <= _MOST_BYTES}


def to_restore(reader: Reader, models: Models) -> list[tuple[Tensor, Tensor]]:
    """Each buffer with its saved values. It warns of those that may be wrong and cannot be restored."""
    keys = reader.under((SECTION,))
    pairs, empty, different = [], [], []
    for name, buffer, is_empty in _buffers_of(models):
        saved = reader.read_whole({(): keys[name,]}) if (name,) in keys else None
        if saved is None or saved.shape != buffer.shape or buffer.is_meta:
            empty += [name] if is_empty else []
        elif is_empty:
            pairs.append((buffer, saved))
        elif not torch.isclose(saved.to(buffer), buffer, rtol=1e-2, atol=0, equal_nan=True).all():
            different.append(name)
    for names, problem in (
        (empty, f"still holds what to_empty left in it, and {reader.path} does not have it"),
        (different, f"is not what it was when {reader.path} was saved, and is left as it is"),
    ):
        if names:
            warnings.warn(
                f"isoshard: the buffer '{names[0]}'{f' (one of {len(names)})' if len(names) > 1 else ''} {problem}. "
                "It is not persistent, so if the model came from the meta device, initialise it after to_empty.",
                stacklevel=1,
            )
    return pairs
