"""`stats`: what one rank has held, sent and waited for."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from torch import Tensor, nn

from ... import _C
from ..._torch.internals import local_of
from ..parameters.subclasses import plain_parts
from ..runtime.model import named_units
from ..runtime.unit import Unit


@dataclass(frozen=True)
class UnitStats:
    """One rank's figures for one unit. Counts and times are since wrapping."""

    name: str
    shard_bytes: int
    gradient_bytes: int
    whole_bytes: int  # What its parameters take while they are gathered.
    gathered_bytes: int  # Held now.
    gathers: int
    gather_bytes: int
    seconds_waiting_for_gathers: float
    exchanges: int
    exchange_bytes: int
    seconds_waiting_for_exchanges: float


_COLUMNS = {
    "shard_bytes": "Shards",
    "gradient_bytes": "Gradients",
    "whole_bytes": "Whole",
    "gathered_bytes": "Gathered now",
    "gathers": "Gathers",
    "gather_bytes": "Sent",
    "seconds_waiting_for_gathers": "Waited",
    "exchanges": "Exchanges",
    "exchange_bytes": "Sent",
    "seconds_waiting_for_exchanges": "Waited",
}


class UnitTable(tuple[UnitStats, ...]):
    """Outermost unit first. It prints as a table."""

    def __repr__(self) -> str:
        rows = [["Unit", *_COLUMNS.values()]]
        rows += [[unit.name, *(_cell(column, getattr(unit, column)) for column in _COLUMNS)] for unit in self]
        rows += [["All", *(_cell(column, sum(getattr(unit, column) for unit in self)) for column in _COLUMNS)]]
        first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
        return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def _cell(column: str, value: float) -> str:
    if column.endswith("bytes"):
        return f"{value / 1e6:,.2f} MB"
    return f"{value:.3f} s" if column.startswith("seconds") else str(value)


@dataclass(frozen=True)
class Stats:
    """One rank's figures for the units of a model."""

    transport: str
    gathers: int  # Since wrapping.
    exchanges: int
    gathered_bytes: int  # Held now.
    # These count everything on these ranks, other models too. See include/isoshard/traffic.h.
    rounds: int = 0
    transfers: int = 0
    gather_bytes: int = 0
    exchange_bytes: int = 0
    seconds_waiting: float = 0
    peak_buffer_bytes: int = 0
    control_messages: int = 0
    control_bytes: int = 0
    launches: int = 0  # How many of isoshard's own kernels this process has launched. ATen's are not counted.
    units: UnitTable = field(default=UnitTable(), repr=False)


_TRAFFIC = [each.name for each in fields(Stats) if hasattr(_C.Traffic, each.name)]


def stats(model: nn.Module) -> Stats:
    units = named_units(model)
    if not units:
        raise ValueError(f"isoshard: stats found no unit in this {type(model).__name__}. Wrap it with isoshard first.")
    each = UnitTable(_stats_of(unit, name or type(model).__name__) for unit, name in units.items())
    traffic = [engine.traffic() for engine in {group.engine for unit in units for group in unit.groups}]
    return Stats(
        transport=next(iter(units)).engine.transport,
        launches=_C.count_launches(),
        units=each,
        **{name: sum(getattr(unit, name) for unit in each) for name in ("gathers", "exchanges", "gathered_bytes")},
        **{name: sum(getattr(engine, name) for engine in traffic) for name in _TRAFFIC},
    )


def _stats_of(unit: Unit, name: str) -> UnitStats:
    counted, stored = unit.core.stats(), [entry.stored for entry in unit.entries]
    return UnitStats(
        name=name,
        shard_bytes=_bytes_of(stored),
        gradient_bytes=_bytes_of(parameter.grad for parameter in stored if parameter.grad is not None),
        **{column: getattr(counted, column) for column in _COLUMNS if hasattr(counted, column)},
    )


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    parts = (part for tensor in tensors for part in plain_parts(local_of(tensor)))
    return sum(part.numel() * part.element_size() for part in parts)
