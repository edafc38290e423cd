"""Finds ranks that save different values under one name.

A checkpoint keeps the lowest rank's value under each name. That is right for replicas, and would lose an expert that
each rank has its own of, or a pipeline stage whose layers are named like another's.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import _C
from .._torch.internals import is_wrapper, local_of

# The placements and coordinates that cut a piece. Two ranks with the same hold the same elements.
Place = tuple[tuple[str, int, int], ...]

# For each name and place, a fingerprint and the rank that holds that piece.
Fingerprints = dict[tuple[str, Place], tuple[int, int]]


def of(tensors: Mapping[str, Tensor], rank: int) -> Fingerprints:
    plain = {name: tensor for name, tensor in tensors.items() if not is_wrapper(local_of(tensor))}
    dense = {name: tensor for name, tensor in plain.items() if tensor.layout == torch.strided}
    return {(name, _place_of(t)): (_C.fingerprint(local_of(t).detach()), rank) for name, t in dense.items()}


def merged(parts: Iterable[Fingerprints]) -> Fingerprints:
    known: Fingerprints = {}
    for part in parts:
        for piece, (fingerprint, rank) in part.items():
            first_fingerprint, first_rank = known.setdefault(piece, (fingerprint, rank))
            if fingerprint != first_fingerprint:
                raise RuntimeError(
                    f"rank {first_rank} and rank {rank} hold different values under the one name '{piece[0]}', so one "
                    "would be lost. Give each pipeline stage's layers names of their own, make a parameter that "
                    "differs by rank a DTensor, or save each to a folder of its own."
                )
    return known


def _place_of(tensor: Tensor) -> Place:
    if not isinstance(tensor, DTensor):
        return ()
    mesh = tensor.device_mesh
    cuts = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=True)
    return tuple(
        (repr(placement), index, size) for placement, index, size in cuts if size > 1 and not placement.is_replicate()
    )
