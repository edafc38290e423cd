"""Shows an operator all of a sharded tensor, as one process would see it."""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from ... import _C
from ..._torch.internals import completed, is_fake, local_of, make_dtensor
from ..runtime.model import live_groups


def engine_of(tensor: object) -> _C.Engine | None:
    """`None` unless the tensor has values and lies on a unit's mesh, as parameters and their gradients do."""
    if not isinstance(tensor, DTensor) or local_of(tensor).is_meta or is_fake(tensor):
        return None
    # Newest first: a mesh equals one of the same ranks from a process group that has since been destroyed.
    for group in reversed(live_groups()):
        first = next((entry.stored for entry in group.store.entries if entry.cut.parallel_mesh is not None), None)
        if tensor.device_mesh in (group.store.placing.mesh, getattr(first, "device_mesh", None)):
            return group.engine
    return None


def whole_of(tensor: Tensor) -> Tensor:
    """Collective."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = local_of(tensor).detach()
    on_mesh = make_dtensor(
        local.to(tensor.device_mesh.device_type), tensor.device_mesh, tensor.placements, tensor.shape
    )
    return completed(on_mesh.full_tensor()).to(local.device, copy=True)


def replicated_on(mesh: DeviceMesh, whole: Tensor) -> Tensor:
    """Every rank must already have `whole`."""
    return make_dtensor(whole, mesh, (Replicate(),) * mesh.ndim, whole.shape)


def read_whole_number(operator: Any, args: tuple[DTensor], _: object) -> Any:
    """DTensor's `item`, `float` and `bool` give this rank's part of a sum over shards, such as a gradient's norm."""
    (number,) = args
    is_part = not all(placement.is_replicate() for placement in number.placements)
    if not is_part or (engine := engine_of(number)) is None:
        return operator(local_of(number))
    # A rank that reads alone gets an error from this round, where the sum would hang.
    engine.share("item() of a sum over shards, which every rank must call", b"")
    return operator(whole_of(number))
