"""Takes the fingerprints of one rank's shards, inputs and terms, and leaves them on their devices."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import _C
from ..._checkpoints.regions import Regions, is_later_replica
from ..._torch.internals import is_wrapper, local_of
from ..._torch.pytrees import tensors_in
from ..._wrap.parameters.slots import plain_name
from ..._wrap.parameters.stand_ins import stored_for
from ..._wrap.parameters.subclasses import plain_parts
from ..._wrap.runtime.groups import Group
from ..._wrap.runtime.unit import Unit

Place = tuple[Sequence[int], Sequence[int]]  # A part's offsets, and the whole tensor's shape.


@dataclass(eq=False)
class Shards:
    """Some of a model's parameters, with what is known of each."""

    names: list[str]
    counts: np.ndarray  # 1 where this rank is the first that holds its shard, and else 0.
    # Over a shard's data-parallel replicas these add up to 0. So the fingerprints times these do, if all agree.
    balances: np.ndarray
    holders: Sequence[object]  # Equal on ranks that should hold the same values, or `None` if there are no others.


class Taken(NamedTuple):
    """Fingerprints by parameter, or of a forward's tensors."""

    array: str  # In a record.
    values: Tensor
    shards: Shards | None = None
    micro_batch: int | None = None


def _plain(tensor: Tensor | None) -> Tensor | None:
    """`None` for a quantized tensor, whose parts are not cut as it is."""
    if tensor is None or not is_wrapper(local := local_of(tensor)):
        return None if tensor is None else local_of(tensor)
    parts = plain_parts(local)
    return parts[0] if len(parts) == 1 and parts[0].shape == local.shape and not is_wrapper(parts[0]) else None


def _fingerprints(tensors: Sequence[Tensor | None], places: Sequence[Place]) -> Iterator[Tensor]:
    """One result for each device."""
    devices = [None if tensor is None else tensor.device for tensor in tensors]
    for device in filter(None, dict.fromkeys(devices)):
        own = [tensor if place == device else None for tensor, place in zip(tensors, devices, strict=True)]
        yield _C.additive_fingerprints(own, places, device)


def fingerprints_of_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They are counted as if they lay end to end, so their order matters."""
    plain = [tensor.to_dense() for tensor in map(_plain, tensors) if tensor is not None and not tensor.is_meta]
    plain = [part for tensor in plain for part in (tensor.unbind() if tensor.is_nested else [tensor])]
    starts = np.cumsum([0, *(tensor.numel() for tensor in plain)]).tolist()
    flat = [tensor.detach().reshape(-1) for tensor in plain]
    return list(_fingerprints(flat, [((start,), (starts[-1],)) for start in starts[:-1]]))


def data_in(arguments: Any) -> list[Tensor]:
    """What needs a gradient is another model's output, or another stage's."""
    return [tensor for tensor in tensors_in(arguments) if not tensor.requires_grad]


class Naming:
    """Gives parameters their names in the ledger. Models that are wrapped apart may use the same ones."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._copies: dict[str, int] = {}
        self._in_modules: dict[Tensor, str] = {}

    def for_model(self, root: Unit, modules: list[nn.Module], former: list[str]) -> Callable[[Tensor], str]:
        """`former` are the names that it had before its parameters were replaced."""
        if not all(parameter in self._in_modules for parameter in _parameters_of(root)):
            self._in_modules |= {stored_for(p): plain_name(n) for each in modules for n, p in each.named_parameters()}
        freed = {re.sub(r" \(\d+\)$", "", name): name for name in former}

        def name_of(parameter: Tensor) -> str:
            unique = name = self._in_modules.get(parameter, "unnamed")
            if name in freed:
                return freed.pop(name)
            while unique in self._taken:
                self._copies[name] = self._copies.get(name, 1) + 1
                unique = f"{name} ({self._copies[name]})"
            self._taken.add(unique)
            return unique

        return name_of


class WatchedModel:
    """It does not keep the model alive."""

    def __init__(self, root: Unit, name_of: Callable[[Tensor], str]) -> None:
        groups = [group for unit in root.model.units for group in unit.groups]
        self.parameters = _parameters_of(root)
        regions = Regions()
        found = [next(iter(regions.of("a parameter", parameter)), None) for parameter in self.parameters]
        self._places = [(region.chunk.offsets, region.whole_shape) if region else ((), ()) for region in found]
        rows = {group: list(_rows_of(group, name_of)) for group in groups if group.store.entries}
        self.shards = _shards_from([row for own in rows.values() for row in own])
        # An expert's terms come from all the tokens of a wave, so they belong to no one micro-batch.
        self._groups = {group: _shards_from(own) for group, own in rows.items() if group.engine is root.engine}
        for group in self._groups:
            group.configure(fingerprints_terms=True)

    def is_as(self, root: Unit) -> bool:
        return list(map(id, self.parameters)) == list(map(id, _parameters_of(root)))

    def stop(self) -> None:
        for group in self._groups:
            group.configure(fingerprints_terms=False)
            group.core.take_term_fingerprints()

    def take(self, array: str) -> list[Taken]:
        tensors = [parameter.grad for parameter in self.parameters] if array == "sum" else self.parameters
        return [Taken(array, values, self.shards) for values in _fingerprints([*map(_plain, tensors)], self._places)]

    def take_terms(self, micro_batch: int | None) -> list[Taken]:
        """Those since the last call. Where a step has told the engine k, they have that, and not `micro_batch`."""
        return [
            Taken("terms", values, shards, micro_batch if k is None else k)
            for group, shards in self._groups.items()
            for values, k in group.core.take_term_fingerprints()
        ]


def _parameters_of(root: Unit) -> list[Tensor]:
    return [entry.stored for unit in root.model.units for entry in unit.entries]


def _rows_of(group: Group, name_of: Callable[[Tensor], str]) -> Iterator[tuple[str, bool, int, object]]:
    """Each parameter's value for each field of `Shards`."""
    rank, ranks, placing = group.engine.rank, group.engine.ranks, group.store.placing
    first_in_job = int(placing.mesh.mesh.flatten()[0])
    for entry in group.store.entries:
        stored, shards = entry.stored, 1 if placing.is_replicated or not entry.stored.ndim else entry.cut.shards
        name, is_first = name_of(stored), rank < shards
        counts = not is_later_replica(stored) if isinstance(stored, DTensor) else is_first
        holder = (name, first_in_job, rank % shards) if shards < ranks else None
        yield name, counts, 1 - is_first * (ranks // shards), holder


def _shards_from(rows: list[tuple[str, bool, int, object]]) -> Shards:
    names, counts, balances, holders = zip(*rows, strict=True) if rows else [()] * 4
    return Shards(list(names), np.array(counts, np.int64), np.array(balances, np.int64), holders)


class OnHost:
    """Fingerprints on their way from the devices."""

    def __init__(self, taken: list[Taken]) -> None:
        self._taken = taken
        self._copies: dict[torch.device, Tensor] = {}
        self._events = []
        for device in {each.values.device for each in taken}:
            joined = torch.cat([each.values for each in taken if each.values.device == device])
            self._copies[device] = joined.to("cpu", non_blocking=True)
            if device.type != "cpu":
                self._events.append(torch.accelerator.current_stream(device).record_event())

    def arrays(self) -> Iterator[tuple[Taken, np.ndarray]]:
        for event in self._events:
            event.synchronize()
        rest = {device: copy.numpy() & 0xFFFFFFFF for device, copy in self._copies.items()}
        for each in self._taken:
            device, count = each.values.device, each.values.shape[0]
            yield each, rest[device][:count]
            rest[device] = rest[device][count:]
