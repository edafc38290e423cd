"""Checks that a tensor's pieces hold each of its elements once. Torch loads whatever there is, and leaves the rest."""

import itertools
from collections import Counter
from collections.abc import Sequence

from torch.distributed.checkpoint.metadata import TensorStorageMetadata


def is_covered(tensor: TensorStorageMetadata) -> bool:
    shape = tuple(tensor.size)
    if any(len(chunk.offsets) != len(shape) or len(chunk.sizes) != len(shape) for chunk in tensor.chunks):
        return False
    if 0 in shape:
        return True
    boxes = [list(zip(chunk.offsets, chunk.sizes, strict=True)) for chunk in tensor.chunks if 0 not in chunk.sizes]
    cut = [dim for dim, size in enumerate(shape) if any(box[dim] != (0, size) for box in boxes)]
    # A box is a signed sum of the regions beyond its corners. So the boxes add up to the whole if their corners do.
    corners: Counter[tuple[int, ...]] = Counter()
    for box in boxes:
        _add_corners(corners, [box[dim] for dim in cut], 1)
    _add_corners(corners, [(0, shape[dim]) for dim in cut], -1)
    return not any(corners.values())


def _add_corners(corners: Counter[tuple[int, ...]], box: Sequence[tuple[int, int]], sign: int) -> None:
    for are_far in itertools.product((0, 1), repeat=len(box)):
        corner = tuple(start + size * is_far for (start, size), is_far in zip(box, are_far, strict=True))
        corners[corner] += sign * (-1) ** sum(are_far)
