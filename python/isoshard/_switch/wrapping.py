"""What reproducible mode adds to `fully_shard` and `replicate`."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .. import _C
from .._wrap.parameters.placing import Placing
from .._wrap.parameters.slots import walk
from .._wrap.runtime import listeners
from .._wrap.runtime.engines import engine_for, group_of
from .._wrap.runtime.model import named_units
from .._wrap.runtime.reduction_tree import fan_in_of, tree_from
from .._wrap.runtime.unit import Unit, is_wrapped
from .._wrap.shards import filling
from .clock import Clock


def watch(clock: Clock) -> None:
    listeners.before_wrapping.append(_start_from_first_rank)
    listeners.after_wrapping.append(functools.partial(_include, clock))


def _start_from_first_rank(modules: list[nn.Module], placing: Placing, ignored: Iterable[nn.Parameter]) -> None:
    """Collective. Each rank is about to keep its rows of its own copy, which it may have drawn from its own seed."""
    if group_of(placing.mesh) is None or placing.is_replicated:
        return
    owned = [owner for module in modules for _, owner in walk(module, is_wrapped)]
    found = dict.fromkeys(t for owner in owned for t in (*owner.parameters(False), *owner.buffers(False)))
    left_out = set(ignored)
    tensors = [t.detach() for t in found if type(t) in (Tensor, nn.Parameter) and t not in left_out]
    own = (
        b"meta" if any(t.is_meta for t in tensors) else repr([_C.fingerprint(t.contiguous()) for t in tensors]).encode()
    )
    engine, purpose = engine_for(placing.mesh, device=placing.cut.compute_device), "the copying of rank 0's weights"
    messages = set(engine.share(purpose, own))
    for tensor in tensors if len(messages) > 1 and b"meta" not in messages else ():
        travelling = tensor.to(placing.cut.compute_device)
        engine.broadcast(purpose, [travelling])
        with torch.no_grad():
            tensor.copy_(travelling)


def _include(clock: Clock, unit: Unit) -> None:
    """Collective. For a new unit, with those under it."""
    if unit.is_fake:
        return
    units = list(named_units(*unit.modules))
    declared = (fan_in_of(each) for each in units if each.core.is_reproducible and fan_in_of(each) != clock.run.fan_in)
    fan_in = next(declared, clock.run.fan_in)
    _C.Step.make_reproducible([each.core for each in units], tree_from(fan_in))
    clock.note_wrapping(unit)
    filling.follow_views(True)
