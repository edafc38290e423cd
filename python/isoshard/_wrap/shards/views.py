"""Makes a write through a view of a shard reach the shard.

For a view that crosses the shards, such as `weight[0]`, DTensor gathers a copy and gives a view of that.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement

from ..._torch.internals import (
    NO_TORCH_FUNCTION,
    RUN_REDISTRIBUTED,
    completed,
    local_of,
    make_dtensor,
    with_class,
    written_by,
)
from ..._torch.patching import around
from ..._torch.pytrees import map_tensors, tensors_in
from .wholes import engine_of


class Copy(NamedTuple):
    """This rank's part of a shard that was redistributed to `placements`."""

    shard: DTensor
    values: Tensor
    placements: tuple[Placement, ...]

    def follow(self, view: Tensor) -> Tensor:
        """Makes a view of `values` write through to the shard."""
        if isinstance(view, _ViewOfCopy):  # Redistributing it took no copy.
            return view
        followed: _ViewOfCopy = with_class(view, _ViewOfCopy)
        followed.plain, followed.copy = view, self
        return followed

    def refresh(self) -> None:
        """Collective. The shard may have changed since the view was made."""
        self.values.copy_(self._moved(local_of(self.shard), self.shard.placements, self.placements))

    def store(self) -> None:
        local_of(self.shard).detach().copy_(self._moved(self.values, self.placements, self.shard.placements))

    def _moved(self, local: Tensor, source: tuple[Placement, ...], target: tuple[Placement, ...]) -> Tensor:
        mesh = self.shard.device_mesh
        placed = make_dtensor(_plain(local).detach().to(mesh.device_type), mesh, source, self.shard.shape)
        return completed(local_of(placed.redistribute(placements=target)))


class _ViewOfCopy(Tensor):
    """What is written to it also reaches the shard. All ranks must write together."""

    __torch_function__ = NO_TORCH_FUNCTION
    plain: Tensor
    copy: Copy

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        kwargs = kwargs or {}
        views = [tensor for tensor in tensors_in(written_by(operator, args, kwargs)) if isinstance(tensor, cls)]
        copies = {id(view.copy): view.copy for view in views}.values()
        for copy in copies:
            copy.refresh()
        result = operator(*map_tensors(_plain, args), **map_tensors(_plain, kwargs))
        if len(copies) == 1:
            views[0].copy.store()
        else:  # They may be copies of one shard, so each view is written in turn over what the last one left.
            for view, values in [(view, view.plain.clone()) for view in views]:
                view.copy_(values)
        if views:
            return map_tensors(lambda tensor: next((view for view in views if view.plain is tensor), tensor), result)
        return map_tensors(args[0].copy.follow, result) if operator.is_view and isinstance(args[0], cls) else result

    # Torch refuses these for a class that has operators of its own.

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain.numpy(force=force)

    def tolist(self) -> Any:
        return self.plain.tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain.clone()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.plain)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.plain if isinstance(tensor, _ViewOfCopy) else tensor


@functools.cache
def watch() -> None:
    @around(*RUN_REDISTRIBUTED)
    def _(run: Callable[..., Any], dispatcher: object, operator: Any, args: tuple[Any, ...], call: Any) -> Any:
        results = run(dispatcher, operator, args, call)
        if not operator.is_view or not _is_shard(args[0]) or (values := call.local_args[0]) is local_of(args[0]):
            return results
        placements = call.output_sharding.redistribute_schema.args_spec[0].placements
        # A view of a view of a copy may need a second copy. Storing that one then writes through the first.
        return map_tensors(Copy(args[0], completed(values), placements).follow, map_tensors(completed, results))

    @around(DTensor, "full_tensor")
    def _(full_tensor: Callable[..., Tensor], tensor: DTensor, **options: Any) -> Tensor:
        """Its result is the caller's to change."""
        whole = full_tensor(tensor, **options)
        return whole.clone() if isinstance(whole, _ViewOfCopy) else whole


def _is_shard(tensor: Any) -> bool:
    """Not an activation, and not a parameter that autograd would refuse a write to."""
    return (
        isinstance(tensor, DTensor)
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and type(local_of(tensor)) in (Tensor, nn.Parameter, _ViewOfCopy)
        and not any(placement.is_partial() for placement in tensor.placements)
        and engine_of(tensor) is not None
    )
