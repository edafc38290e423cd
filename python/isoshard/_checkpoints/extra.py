"""`extra` in a checkpoint: one pickle, since flattening would turn its keys into strings and drop its empty containers.

Its DTensors are taken out, and saved in pieces like the model's. The pickle has a call of `saved_shard` in their place.
"""

import io
import pickle
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._torch.internals import is_placed_like, is_wrapper, local_of
from .names import Models
from .reader import Reader
from .reading import explaining
from .unpickling import load_archive

PICKLE, SHARDS = "isoshard_extra", "isoshard_shards"


def saved_shard(*recipe: object) -> NoReturn:
    """It is known by this name alone, whichever module the pickle says it is in."""
    raise RuntimeError("isoshard: this extra holds sharded tensors. Read it with isoshard.load.")


def shards_in(extra: Any) -> dict[str, DTensor]:
    """By labels that are the same on every rank, sorted: a dictionary's order need not be."""
    found: list[DTensor] = []

    class Finder(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, DTensor):
                found.append(value)
            return (int, ()) if isinstance(value, Tensor) else NotImplemented

    try:
        Finder(io.BytesIO()).dump(extra)
    except Exception:
        if found:  # Otherwise it matters only on the rank whose `extra` is kept, which pickles it again.
            raise
    paths = _paths_in(extra) if found else {}
    return dict(sorted(((paths.get(id(t), f"#{n}"), t) for n, t in enumerate(found)), key=lambda item: item[0]))


def _paths_in(extra: Any) -> dict[int, str]:
    paths: dict[int, str] = {}
    pending = [("extra", extra)]
    while pending:
        path, value = pending.pop()
        if paths.setdefault(id(value), path) is path and isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            # An optimizer's state is keyed by tensors, which print their own rows.
            pending += [
                (f"{path}[{key if isinstance(key, str | int) else n!r}]", v) for n, (key, v) in enumerate(items)
            ]
    return paths


def pickled(extra: Any, shards: dict[str, DTensor], models: Models) -> Tensor:
    numbers = {id(shard): number for number, shard in enumerate(shards.values())}
    by_shape: dict[torch.Size, dict[str, Tensor]] = {}
    for name, parameter in models.parameters.items():
        by_shape.setdefault(parameter.shape, {})[name] = parameter

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, DTensor):
                return NotImplemented
            if id(value) not in numbers:
                raise RuntimeError("extra makes new DTensors whenever it is pickled. Put its state_dict() there.")
            alike = [name for name, other in by_shape.get(value.shape, {}).items() if is_placed_like(other, value)]
            dim = next((placement.dim for placement in value.placements if isinstance(placement, Shard)), None)
            recipe = (numbers[id(value)], next(iter(alike), None), dim)
            return saved_shard, (*recipe, isinstance(value, nn.Parameter), value.requires_grad)

    content = io.BytesIO()
    torch.save(extra, content, pickle_module=SimpleNamespace(Pickler=Pickler, __name__="pickle"))
    return torch.frombuffer(content.getbuffer(), dtype=torch.uint8).clone()


def read(reader: Reader, models: Models) -> Any:
    content = reader.read_whole(reader.under((PICKLE,)))
    if content is None:
        return reader.read_whole(reader.under(("extra",)))
    blanks: dict[str, Tensor] = {}

    def make_shard(number: int, like: str | None, dim: int | None, is_parameter: bool, requires_grad: bool) -> Tensor:
        key = f"{SHARDS}.{number}"
        blanks[key] = blank = _blank(reader, key, models, like, dim)
        return nn.Parameter(blank, requires_grad) if is_parameter else blank.detach().requires_grad_(requires_grad)

    names: set[str] = set()

    def own(module: str, name: str) -> Any:
        names.add(name)
        return make_shard if name == saved_shard.__name__ else None

    with explaining(f"the extra in {reader.path}"):
        extra = load_archive(io.BytesIO(content.numpy().tobytes()), "cpu", reader.weights_only, own)
    # The first release pickled DTensors as they were.
    for label, tensor in shards_in(extra).items() if DTensor.__name__ in names else ():
        if local_of(tensor).shape != tensor.shape:
            raise RuntimeError(
                f"only rank 0's shard of {label} was saved in {reader.path}. Read the model and the optimizer with "
                "torch.distributed.checkpoint.load, and save them again."
            )
    reader.data.read(blanks)
    return extra


def _blank(reader: Reader, key: str, models: Models, like: str | None, dim: int | None) -> Tensor:
    """Cut like the parameter that it was cut like, or else on the model's mesh. It is whole if the model is."""
    info = reader.tensor_info(key)
    assert info is not None
    parameter = models.parameters.get(like or "")
    if parameter is not None and parameter.shape == info.size and not is_wrapper(local_of(parameter)):
        return torch.empty_like(parameter, dtype=info.properties.dtype, requires_grad=False)
    mesh = next((p.device_mesh for p in models.parameters.values() if isinstance(p, DTensor)), None)
    if mesh is None:
        return torch.empty(info.size, dtype=info.properties.dtype, device="cpu")
    placements = [*[Replicate()] * (mesh.ndim - 1), Replicate() if dim is None else Shard(dim)]
    return dtensor.empty(info.size, dtype=info.properties.dtype, device_mesh=mesh, placements=placements)
