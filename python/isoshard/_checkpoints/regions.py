"""Which parts of a tensor this rank holds, as PyTorch's distributed checkpoints count them."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.distributed.tensor import DTensor

from .._torch.internals import distribute_like, inner_tensors, is_wrapper, local_of


class Region(NamedTuple):
    chunk: ChunkStorageMetadata
    values: Tensor
    whole_shape: torch.Size


class Regions:
    """It remembers each way of cutting that it has met, since torch is slow to work one out."""

    def __init__(self) -> None:
        self._known: dict[object, list[WriteItem]] = {}
        self._current_meshes: dict[int, object] = {}  # By identity, since a stale mesh equals its successor.

    def of(self, name: str, tensor: Tensor) -> list[Region]:
        local = local_of(tensor)
        if isinstance(tensor, DTensor) and id(tensor.device_mesh) not in self._current_meshes:
            require_current_meshes({name: tensor})
            self._current_meshes[id(tensor.device_mesh)] = tensor.device_mesh
        if hasattr(local, "__get_tensor_shard__") or hasattr(local, "local_shards") or hasattr(local, "global_shape"):
            return [_region(item, find_tensor_shard(tensor, item.index)) for item in _items_of(tensor)]
        if not isinstance(tensor, DTensor):
            return [Region(ChunkStorageMetadata(torch.Size([0] * tensor.ndim), tensor.shape), tensor, tensor.shape)]
        if any(placement.is_partial() for placement in tensor.placements):
            raise RuntimeError(
                f"'{name}' is placed as {tensor.placements}, so no rank has its values. Redistribute it."
            )
        cut = tensor.shape, tensor.device_mesh, tensor.placements
        if cut not in self._known:
            # A quantized tensor lacks operators that torch's planner uses.
            blank = torch.empty(local.shape, dtype=local.dtype, device="meta")
            self._known[cut] = _items_of(distribute_like(blank, tensor) if is_quantized(local) else tensor)
        regions = [_region(item, local) for item in self._known[cut]]
        # Torch works out a DTensor's piece from its placements, and never looks at what the rank holds.
        if any(region.chunk.sizes.numel() != local.numel() for region in regions):
            raise RuntimeError(
                f"'{name}' has shape {list(tensor.shape)} and is placed as {tensor.placements}, which does not fit "
                f"this rank's {list(local.shape)}. Give DTensor.from_local the shape and stride of the whole."
            )
        return regions


def require_current_meshes(tensors: Mapping[str, Tensor]) -> None:
    """A mesh keeps the coordinate that this process had when it was made, and a shard's offset follows from that."""
    meshes = {id(t.device_mesh): (name, t.device_mesh) for name, t in tensors.items() if isinstance(t, DTensor)}
    for name, mesh in meshes.values() if dist.is_initialized() else ():
        coordinate = mesh.get_coordinate()
        if mesh.size() > 1 and coordinate is not None and (old := int(mesh.mesh[tuple(coordinate)])) != dist.get_rank():
            raise RuntimeError(
                f"isoshard: '{name}' lies on the mesh of an earlier process group, in which rank {dist.get_rank()} was "
                f"rank {old}. Save before destroy_process_group, and afterwards build the mesh and the model again."
            )


def is_quantized(tensor: Tensor) -> bool:
    return is_wrapper(tensor) and inner_tensors(tensor) is not None


def is_later_replica(tensor: DTensor) -> bool:
    """Whether a rank before this one holds the same elements."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return any(placement.is_replicate() and place for placement, place in places)


def _items_of(tensor: Tensor) -> list[WriteItem]:
    return create_default_local_save_plan({"": tensor}, False).items


def _region(item: WriteItem, values: Tensor) -> Region:
    assert item.tensor_data is not None
    return Region(item.tensor_data.chunk, values, item.tensor_data.size)


def narrowed(tensor: Tensor, offsets: torch.Size, sizes: torch.Size) -> Tensor:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        if size != tensor.shape[dim]:
            tensor = tensor.narrow(dim, offset, size)
    return tensor


def is_covered(tensor: TensorStorageMetadata) -> bool:
    """Whether the pieces hold each element once. Torch loads whatever there is, and leaves the rest."""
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
