"""Tensors that wrap others, as torchao's do. Their inner tensors are copied as they are, so nothing is rounded anew."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.planner import ReadItem

from .._torch.internals import inner_tensors, with_inner_tensors
from .._wrap.parameters.subclasses import as_plain, plain_parts
from .regions import is_quantized, narrowed


def map_parts(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Converts a plain tensor, or each of a wrapper's."""
    if not is_quantized(tensor):
        return convert(tensor)
    parts = {name: map_parts(part, convert) for name, part in (inner_tensors(tensor) or {}).items()}
    return with_inner_tensors(tensor, parts, tensor.shape)


def dequantized(tensor: Any) -> Tensor:
    if isinstance(blocks := getattr(tensor, "block_size", None), list | tuple) and len(blocks) == tensor.ndim:
        tensor.block_size = list(map(min, blocks, tensor.shape))  # One scale may span all the shards.
    if hasattr(tensor, "get_original_weight"):  # NF4's `dequantize` is a helper for something else.
        return tensor.get_original_weight()  # type: ignore[no-any-return]
    return as_plain(tensor) if type(tensor).dequantize is Tensor.dequantize else tensor.dequantize()


class Draft:
    """A quantized shard's new contents. They are put together apart from it, since they may turn out not to fit."""

    def __init__(self, key: str, shard: Tensor) -> None:
        self._key, self._shard = key, shard
        self._draft = map_parts(shard, lambda part: part.detach().clone())
        self._shared: set[int] = set()  # The parts that belong to no row, and have been filled.

    def take(self, piece: Tensor, item: ReadItem) -> None:
        if not is_quantized(piece):  # Its own library quantizes the values.
            values = narrowed(piece, item.storage_offsets, item.lengths).to(self._shard.device)
            narrowed(self._draft, item.dest_offsets, item.lengths).copy_(values)
            return
        saved, own = plain_parts(piece), plain_parts(self._draft)
        if _recipe_of(piece) != _recipe_of(self._draft):
            raise RuntimeError(
                f"'{self._key}' was saved as {_recipe_of(piece)}, and is now {_recipe_of(self._draft)}. Quantize the "
                "model as it was when it was saved."
            )
        for place, (source, target) in enumerate(zip(saved, own, strict=True)):
            if not self._take_part(place, source.to(target.device), target, piece.shape, item):
                raise RuntimeError(
                    f"the quantized blocks of '{self._key}' do not fit this rank's shard. Quantize the model as it "
                    "was, and load it on as many ranks as saved it."
                )

    def _take_part(self, place: int, source: Tensor, target: Tensor, piece_shape: torch.Size, item: ReadItem) -> bool:
        shape = self._draft.shape
        if (source.shape, target.shape) == (piece_shape, shape):
            narrowed(target, item.dest_offsets, item.lengths).copy_(
                narrowed(source, item.storage_offsets, item.lengths)
            )
            return True
        is_cut_by_rows = item.lengths[1:] == piece_shape[1:] == shape[1:]
        saved_rows = _rows_of(source, piece_shape, item.storage_offsets, item.lengths) if is_cut_by_rows else None
        own_rows = _rows_of(target, shape, item.dest_offsets, item.lengths) if is_cut_by_rows else None
        is_alike = source.shape == target.shape
        # A table of codes may happen to be as long as a part that has something for each row.
        is_table = is_alike and (piece_shape != shape or torch.equal(source, target))
        if saved_rows is not None and own_rows is not None and saved_rows.shape == own_rows.shape and not is_table:
            own_rows.copy_(saved_rows)
            return True
        if not is_alike or (place in self._shared and not torch.equal(source, target)):
            return False
        self._shared.add(place)
        target.copy_(source)
        return True

    def put_in_place(self) -> None:
        for target, source in zip(plain_parts(self._shard), plain_parts(self._draft), strict=True):
            target.detach().copy_(source)


def _rows_of(part: Tensor, shape: torch.Size, offsets: torch.Size, sizes: torch.Size) -> Tensor | None:
    """Its share of those rows of the wrapper, if they begin and end with a block."""
    if not part.ndim or not shape or any(len(part) * rows % shape[0] for rows in (offsets[0], sizes[0])):
        return None
    return part.narrow(0, len(part) * offsets[0] // shape[0], len(part) * sizes[0] // shape[0])


def _recipe_of(tensor: Any) -> str:
    """What gives the inner tensors their meaning, and is the same in every shard."""
    context = tensor.__tensor_flatten__()[1]
    entries = context.items() if isinstance(context, dict) else ()
    options = [f"{k}={v}" for k, v in entries if isinstance(v, int | list | tuple | torch.dtype) and "shape" not in k]
    return f"{type(tensor).__name__}({', '.join([*options, *(str(part.dtype) for part in plain_parts(tensor))])})"
