"""Parameters of tensor subclasses, as quantization libraries make them.

A `Parameter` subclass over plain memory, such as bitsandbytes' `Params4bit`, is sharded like any tensor and gets its
class back when gathered. A wrapper subclass, as in torchao, has no memory of its own: its inner tensors travel as
frozen parameters of the same unit, and an `Assembly` puts it together again.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch.internals import as_class, inner_tensors, is_wrapper, sparse_parts, with_inner_tensors
from .shards import Cut


class Part(NamedTuple):
    """An inner tensor."""

    shape: tuple[int, ...]  # The whole tensor's shape.
    own: Tensor
    dim: int = 0  # Along which it is cut.


def refusal_for(tensor: Tensor, cut: Cut) -> str | None:
    """Why this tensor, which is whole and no DTensor, cannot be cut in this way."""
    if hasattr(tensor, "SCB"):
        return "which keeps its own copy of the weight"  # bitsandbytes' Int8Params
    if getattr(tensor, "bnb_quantized", True) is False:
        return "which is not quantized until it is moved to a device"
    if not is_wrapper(tensor):
        return None
    if has_protocol(tensor):
        return refusal_by_protocol(tensor, tensor.shape, cut)
    if tensor.requires_grad or inner_tensors(tensor) is None:
        return "which has no fsdp_pre_all_gather and fsdp_post_all_gather"
    inner = (inner_tensors(tensor) or {}).values()
    if any(map(is_wrapper, inner)) or not any(_runs_along_rows(part, tensor) for part in inner):
        return "whose data is not laid out row by row"
    return "which is cut by rows alone" if cut.dim else None


def refusal_by_protocol(tensor: Tensor, shape: torch.Size, cut: Cut) -> str | None:
    """`tensor` has the hooks, and may be a shard."""
    if not hasattr(tensor, "fsdp_post_all_gather"):
        return "which has fsdp_pre_all_gather and no fsdp_post_all_gather"
    if not shape:
        return "and a scalar"
    if (rows := shape[cut.dim]) % cut.shards and not _takes_outer_size(tensor):
        return f"whose fsdp_pre_all_gather needs equal shards, and {cut.shards} ranks cannot divide its {rows} rows"
    return None


def holds_packed_bits(tensor: Tensor) -> bool:
    """bitsandbytes can store its 4-bit codes in a floating dtype, which must not be cast."""
    return getattr(tensor, "quant_state", None) is not None


def as_parameter_like(plain_class: type, gathered: Tensor, stored: Tensor) -> Tensor:
    """The gathered tensor as a parameter with the class and the attributes that the module's had."""
    parameter = as_class(plain_class, gathered)
    vars(parameter).update({key: value for key, value in vars(stored).items() if not key.startswith("_")})
    return parameter


def plain_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout != torch.strided:
        return sparse_parts(tensor)
    inner = inner_tensors(tensor) if is_wrapper(tensor) else None
    return [tensor] if inner is None else [part for child in inner.values() for part in plain_parts(child)]


def has_protocol(tensor: Tensor) -> bool:
    return hasattr(tensor, "fsdp_pre_all_gather")


def as_plain(tensor: Tensor) -> Tensor:
    """The values that a wrapper stands for, as its own operators give them."""
    if not is_wrapper(tensor):
        return tensor
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    plain.copy_(tensor)
    return plain


def _takes_outer_size(tensor: Any) -> bool:
    return len(inspect.signature(tensor.fsdp_pre_all_gather).parameters) > 1


def _runs_along_rows(inner: Tensor, outer: Tensor) -> bool:
    return inner.ndim > 0 and inner.shape[:1] == outer.shape[:1]


class Assembly(ABC):
    def __init__(self, shape: torch.Size, dtype: torch.dtype, cut: Cut) -> None:
        self.shape = shape
        self.cut = cut
        self.parts: list[Tensor] = []  # Gathered.
        self.compute_dtype = dtype
        self.leaf: Tensor | None = None

    @abstractmethod
    def shard_of(self, whole: Tensor) -> Tensor:
        """This rank's shard, in memory of its own."""

    @abstractmethod
    def take_apart(self, shard: Any) -> list[Part]: ...

    @abstractmethod
    def assemble(self, shard: Any) -> Tensor:
        """Makes or refreshes `leaf` once the parts are gathered."""

    def release(self) -> None:  # noqa: B027
        """Frees whatever `assemble` computed from the parts."""


def assembly_for(
    tensor: Tensor, shape: torch.Size, cut: Cut, module: Callable[[], nn.Module | None], policy: object
) -> Assembly:
    """`tensor` has that shape or, if it has the protocol, may be a shard."""
    return _ByProtocol(shape, tensor.dtype, cut, module, policy) if has_protocol(tensor) else _ByRows(tensor, cut)


class _ByRows(Assembly):
    """Assembles a frozen wrapper. Inner tensors with a row for each of its rows are sharded, and others are kept."""

    def __init__(self, whole: Tensor, cut: Cut) -> None:
        super().__init__(whole.shape, whole.dtype, cut)
        inner = inner_tensors(whole) or {}
        self._shapes = {name: tuple(part.shape) for name, part in inner.items() if _runs_along_rows(part, whole)}

    def shard_of(self, whole: Any) -> Tensor:
        rows = {name: self.cut.own_rows(getattr(whole, name)) for name in self._shapes}
        return with_inner_tensors(whole, rows, (len(next(iter(rows.values()))), *self.shape[1:]))

    def take_apart(self, shard: Any) -> list[Part]:
        return [Part(shape, getattr(shard, name)) for name, shape in self._shapes.items()]

    def assemble(self, shard: Any) -> Tensor:
        whole = with_inner_tensors(shard, dict(zip(self._shapes, self.parts, strict=True)), self.shape)
        self.leaf = nn.Parameter(whole, requires_grad=False)
        return self.leaf


class _ByProtocol(Assembly):
    """Assembles a tensor that has FSDP2's `fsdp_pre_all_gather` and `fsdp_post_all_gather`."""

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, cut: Cut, module: Callable[[], nn.Module | None], policy: object
    ) -> None:
        super().__init__(shape, dtype, cut)
        names = cut.mesh.mesh_dim_names
        self._shard_mesh = cut.mesh[names[-1]] if names and cut.mesh.ndim > 1 else cut.mesh
        self._strides = torch.empty(shape, device="meta").stride()
        self._views: list[tuple[int, ...] | None] = []  # The shapes in which the parts go back, if not their own.
        self._module = module
        self._policy = policy
        self._metadata: object = None
        self._computed: list[tuple[torch.UntypedStorage, int]] = []

    def shard_of(self, whole: Tensor) -> Tensor:
        dim, rank = self.cut.dim, self.cut.owner
        chunks = torch.chunk(whole.detach(), self.cut.shards, dim)
        empty = (*whole.shape[:dim], 0, *whole.shape[dim + 1 :])
        chunk = chunks[rank] if rank < len(chunks) else chunks[0].new_zeros(empty)
        inner = inner_tensors(chunk)
        if inner is None:
            return chunk.clone()
        copies = {name: part.clone(memory_format=torch.contiguous_format) for name, part in inner.items()}
        return with_inner_tensors(chunk, copies, chunk.shape)

    def take_apart(self, shard: Any) -> list[Part]:
        extra = (self.shape, self._strides, self._module(), self._policy) if _takes_outer_size(shard) else ()
        inputs, self._metadata = shard.fsdp_pre_all_gather(self._shard_mesh, *extra)
        self._views = [
            (-1, *given.shape[1:]) if isinstance(given, Tensor) and self.cut.dim else None for given in inputs
        ]
        return list(map(self._part_for, inputs))

    def _part_for(self, given: Any) -> Part:
        """`given` is a tensor, which is cut as the parameter is, or torch's `AllGatherInput`."""
        own, dim = (given, self.cut.dim) if isinstance(given, Tensor) else (given.tensor, given.dim)
        own = torch.atleast_1d(own.detach())
        if isinstance(given, Tensor) and dim and (own.ndim <= dim or own.shape[:dim] != self.shape[:dim]):
            own = own.reshape(*self.shape[:dim], -1)
        dim %= own.ndim
        return Part((*own.shape[:dim], own.shape[dim] * self.cut.shards, *own.shape[dim + 1 :]), own, dim)

    def assemble(self, shard: Any) -> Tensor:
        parts = (part if view is None else part.view(view) for part, view in zip(self.parts, self._views, strict=True))
        arguments = (tuple(parts), self._metadata, self.compute_dtype)
        if self.leaf is not None:
            for storage, size in self._computed:
                if storage.nbytes() != size:
                    storage.resize_(size)
            shard.fsdp_post_all_gather(*arguments, out=self.leaf)
            return self.leaf
        whole, inner = shard.fsdp_post_all_gather(*arguments)
        if whole.shape != self.shape:
            if self.cut.dim and whole.numel() != self.shape.numel():
                raise RuntimeError(
                    f"isoshard: fsdp_post_all_gather gave the shape {list(whole.shape)} for a parameter of shape "
                    f"{list(self.shape)} that is cut along dimension {self.cut.dim}. Make it drop the padding."
                )
            whole = whole.as_strided(self.shape, self._strides, 0)  # Drops the padding of uneven shards.
        gathered = {part.untyped_storage().data_ptr() for part in self.parts}
        storages = [tensor.untyped_storage() for tensor in inner]
        self._computed = [(storage, storage.nbytes()) for storage in storages if storage.data_ptr() not in gathered]
        self.leaf = nn.Parameter(whole, requires_grad=False)
        return self.leaf

    def release(self) -> None:
        if not any(part.untyped_storage().nbytes() for part in self.parts):
            for storage, _ in self._computed:
                storage.resize_(0)
