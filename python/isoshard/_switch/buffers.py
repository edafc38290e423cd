"""Keeps buffers from carrying anything between micro-batches, and gives batch norm the statistics of one rank.

In training, batch norm does not read its running statistics r. So every micro-batch starts from the step's first r, and
its change is set aside as a term. One rank would have ended with r + sum(term_k * decay ** updates after k).
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from .._torch.internals import copy_each, is_saved, keeps_running_statistics, version_of
from .._wrap.parameters.subclasses import plain_parts
from .._wrap.runtime import replicas
from .._wrap.runtime.unit import Unit
from .findings import Finding

# Terms are added as integers, which any order adds alike. This leaves room for 2**22 micro-batches.
_UNIT = float(1 << 40)

# A buffer's version and fingerprint, by its address.
_Looks = dict[int, tuple[int, int]]


@dataclass
class _Term:
    k: int
    statistics: Tensor  # Every norm's means and variances, in one row.
    counters: Tensor


class _Norms:
    """A model's batch norms that are in training, during one step."""

    def __init__(self, modules: list[Any]) -> None:
        self.modules = modules
        self.terms: list[_Term] = []
        self._first = self._read(-1)

    @property
    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        statistics = [tensor for norm in self.modules for tensor in (norm.running_mean, norm.running_var)]
        return statistics, [norm.num_batches_tracked for norm in self.modules]

    def set_aside(self, k: int | None) -> None:
        """A filler has no k."""
        self.terms += [] if k is None else [self._read(k)]
        self._write(self._first.statistics, self._first.counters)

    def add_up(self, count: int, group: dist.ProcessGroup | None) -> None:
        """Collective. No k is `count` or more."""
        first, device = self._first.statistics.double(), self._first.counters.device
        terms = sorted(self.terms, key=lambda term: term.k)
        updates = [term.counters - self._first.counters for term in terms]
        by_k = torch.zeros(count, len(self.modules), dtype=torch.int64, device=device)
        for term, own in zip(terms, updates, strict=True):
            by_k[term.k] += own
        total = _over_ranks(by_k, group).sum(0)
        later = total - by_k.cumsum(0)  # For each k, how many updates come after it.
        counters, widths = self._first.counters + total, [2 * norm.running_mean.numel() for norm in self.modules]
        decays = torch.tensor([1 - (norm.momentum or 0) for norm in self.modules], dtype=torch.float64)
        is_average = torch.tensor([norm.momentum is None for norm in self.modules])
        decays, is_average, repeats = (
            t.to(device, non_blocking=True) for t in (decays, is_average, torch.tensor(widths))
        )
        changes = []
        for term, own in zip(reversed(terms), reversed(updates), strict=True):
            weights = torch.where(is_average, term.counters.double() / counters.clamp(min=1), decays ** later[term.k])
            changes.append((term.statistics - first) * weights.repeat_interleave(repeats, output_size=sum(widths)))
            later[term.k] += own
        self._write(first + _exact_sum(torch.stack([torch.zeros_like(first), *changes]), group), counters)

    def _read(self, k: int) -> _Term:
        statistics, counters = self.tensors
        return _Term(k, torch.cat(statistics), torch.stack(counters))

    def _write(self, row: Tensor, counters: Tensor) -> None:
        """Through `.data`, since a graph that is still to be used may have saved them."""
        statistics, targets = self.tensors
        pieces = row.to(self._first.statistics.dtype).split([tensor.numel() for tensor in statistics])
        copy_each([tensor.data for tensor in statistics], pieces)
        copy_each([tensor.data for tensor in targets], counters.unbind())


def _over_ranks(tensor: Tensor, group: dist.ProcessGroup | None, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    if group is not None and group.size() > 1:
        dist.all_reduce(tensor, operation, group)
    return tensor


def _exact_sum(rows: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum of all ranks' rows, each rounded to 40 bits of its column's largest."""
    largest = _over_ranks(rows.abs().nan_to_num(torch.inf, torch.inf).amax(0), group, dist.ReduceOp.MAX)
    whole = _over_ranks((rows / largest * _UNIT).nan_to_num(0).round().long().sum(0), group)
    return whole.double() / _UNIT * largest


def _training_norms(root: Unit) -> Iterator[Any]:
    holders = (module for unit in root.model.units for module in unit.buffer_holders)
    return (module for module in holders if keeps_running_statistics(module) and module.training)


def has_training_norms(root: Unit) -> bool:
    return next(_training_norms(root), None) is not None


class _Opened:
    """A model's buffers, from its first forward in a step to the update."""

    def __init__(self, root: Unit, looks: _Looks | None, has_norms: bool) -> None:
        self.root, self.looks = root, looks or {}
        self._holders = [holder for unit in root.model.units for holder in unit.buffer_holders]
        norms = [*_training_norms(root)] if has_norms else []
        self.first_look = self._look() if looks is not None else []
        if self._holders and torch.is_grad_enabled():
            root.model.link()
            replicas.keep_in_step(root.model.units)
        self._before = self._look()
        self.first_look = self.first_look if looks is not None else self._before
        # A later forward would otherwise take rank 0's buffers, in the middle of a micro-batch.
        self._broadcasts, root.broadcasts_buffers = root.broadcasts_buffers, False
        self.norms = _Norms(norms) if norms else None

    def changes(self) -> Iterator[Finding]:
        for (buffer, now), before in zip(zip(self._buffers(), self._look(), strict=True), self._before, strict=False):
            if now != before:
                named = (pair for module in self.root.modules for pair in module.named_buffers())
                name = next((name for name, each in named if each is buffer), "")
                cause = f"the buffer '{name}' changes with each rank's own micro-batches"
                yield Finding(cause, "Freeze it while training, or update it after the step.")
                return

    def note_own_writes(self) -> None:
        """The host would have to wait to read them on an accelerator, where their versions must do."""
        for tensor in [] if self.norms is None else [t for part in self.norms.tensors for t in part]:
            self.looks[id(tensor)] = version_of(tensor), self.looks.get(id(tensor), (0, 0))[1]

    def close(self) -> None:
        self.root.broadcasts_buffers = self._broadcasts

    def _buffers(self) -> list[Tensor]:
        return [b for h in self._holders for b in h.buffers(recurse=False) if type(b) is Tensor and is_saved(h, b)]

    def _look(self) -> list[int]:
        known, self.looks = self.looks, {}
        for buffer in (buffers := self._buffers()):
            version, fingerprint = known.get(id(buffer), (None, 0))
            if buffer.is_cpu or version != version_of(buffer):
                fingerprint = hash(tuple(_C.fingerprint(part.contiguous()) for part in plain_parts(buffer.detach())))
            self.looks[id(buffer)] = version_of(buffer), fingerprint
        return [self.looks[id(buffer)][1] for buffer in buffers]


class Buffers:
    def __init__(self) -> None:
        self._looks: weakref.WeakKeyDictionary[Unit, _Looks] = weakref.WeakKeyDictionary()
        self._opened: dict[Unit, _Opened] = {}
        self._k: int | None = None  # Whose changes the norms hold now.
        self._has_run = False

    @property
    def has_norms(self) -> bool:
        return any(opened.norms is not None for opened in self._opened.values())

    @property
    def last_k(self) -> int:
        norms = (opened.norms for opened in self._opened.values() if opened.norms is not None)
        return max((term.k for each in norms for term in each.terms), default=0)

    def before_forward(self, root: Unit, k: int | None, overlaps: bool) -> None:
        """A filler has no k. Micro-batches that overlap, as a pipeline's do, cannot keep their statistics apart."""
        if k != self._k:
            self.set_aside()
        if root not in self._opened:
            self._opened[root] = _Opened(root, self._looks.get(root), has_norms=not overlaps)
        self._k, self._has_run = k, True

    def set_aside(self, has_run: bool = False) -> None:
        for opened in self._opened.values() if self._has_run or has_run else ():
            if opened.norms is not None:
                opened.norms.set_aside(self._k)
                opened.note_own_writes()
        self._has_run = False

    def report(self) -> tuple[list[Finding], dict[str, object]]:
        """Before an update: what is wrong, and what must be the same on all ranks."""
        self.set_aside()
        findings = [finding for opened in self._opened.values() for finding in opened.changes()]
        looks = [hash(tuple(opened.first_look)) for opened in self._opened.values() if opened.first_look]
        norms = [len(opened.norms.modules) for opened in self._opened.values() if opened.norms is not None]
        return findings, {"buffers": sorted(looks), "norms": norms}

    def add_up(self, count: int) -> None:
        """Collective. No micro-batch's k is `count` or more."""
        self.set_aside()
        for root, opened in self._opened.items():
            if opened.norms is not None:
                opened.norms.add_up(count, root.groups[0].process_group)
        self.close()

    def close(self) -> None:
        """Leaves the buffers as they are."""
        for root, opened in self._opened.items():
            opened.close()
            self._looks[root] = opened.looks
        self._opened, self._has_run = {}, False
