"""Marks memory that has no values yet, and finds what is left of the mark.

Going by the values catches every way of filling a tensor, even those that move no version counter.
"""

import torch
from torch import Tensor, nn

from ..._torch.internals import is_fake, is_wrapper, local_of
from .subclasses import holds_packed_bits, plain_parts

# Repeated, these bytes are a NaN that no operator makes, in every floating dtype of 16 bits or more.
_MARK = b"\xfd\x7f"
_LONGEST_WORD = 8
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def mark(tensor: Tensor, *, only_ends: bool = False) -> None:
    """`only_ends` leaves the pages between them untouched, so that they take no memory."""
    if (values := _values_of(tensor)) is None:
        return
    if values.storage_offset() or not values.is_contiguous():
        fresh = torch.empty(values.shape, dtype=values.dtype, device=values.device)
        mark(fresh)
        values.copy_(fresh)
        return
    raw = values.view(-1).view(torch.uint8)
    pairs = raw[: len(raw) // 2 * 2].view(torch.int16)
    for part in (pairs[:_LONGEST_WORD], pairs[-_LONGEST_WORD:]) if only_ends else (pairs,):
        part.fill_(_word_of(2))
    raw[2 * len(pairs) :].fill_(_MARK[0])


def is_marked(tensor: Tensor, *, was_converted: bool = False) -> bool:
    """Whether any of this rank's part still has the mark.

    A cast, or an initialiser that only scales a weight, may have made it another NaN. Only a buffer holds NaN on
    purpose.
    """
    if (values := _values_of(tensor)) is None:
        return False
    holds_floats = (values.is_floating_point() or values.is_complex()) and values.itemsize > 1
    if holds_floats and not holds_packed_bits(tensor):
        if was_converted or isinstance(tensor, nn.Parameter):
            return bool(values.isnan().any())
        size = min(values.itemsize, _LONGEST_WORD)
    elif values.nbytes < min(tensor.nbytes, 4):
        return False
    else:  # Any short pattern turns up by chance among quantized weights.
        size = max(size for size in _WORDS if size <= values.nbytes)
    flat = values.contiguous().view(-1)
    raw = (flat.clone() if flat.storage_offset() else flat).view(torch.uint8)
    return bool(raw[: len(raw) // size * size].view(_WORDS[size]).eq(_word_of(size)).any())


def has_marked_ends(tensor: Tensor) -> bool:
    if (values := _values_of(tensor)) is None:
        return False
    flat = values.flatten()
    return all(is_marked(end, was_converted=True) for end in (flat[:_LONGEST_WORD], flat[-_LONGEST_WORD:]))


def _word_of(size: int) -> int:
    return int.from_bytes((_MARK * size)[:size], "little")


def _values_of(tensor: Tensor) -> Tensor | None:
    """A quantized tensor's are its largest part. The others, such as scales, may be computed later."""
    values = max(plain_parts(local_of(tensor)), key=Tensor.numel)
    if values.is_meta or is_fake(values) or is_wrapper(values) or values.layout != torch.strided or values.is_quantized:
        return None
    return values.detach().as_subclass(Tensor) if values.numel() else None
