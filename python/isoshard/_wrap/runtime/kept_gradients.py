"""Serves scripts that handle `.grad` themselves while a sharded unit keeps gradients that `.grad` does not show.

Clearing `.grad` drops those too. Any other change would miss them, and is refused.
"""

import dis
import functools
import weakref
from dataclasses import dataclass, field
from types import CodeType

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._torch.internals import (
    distribute_like,
    frames,
    in_backward,
    is_same_memory,
    local_of,
    never_compiled,
    version_of,
)
from ..._torch.patching import replace
from ..parameters import stand_ins
from .groups import Group
from .model import group_holding

_plain_grad = vars(Tensor.__base__)["grad"]
# Torch and isoshard read `.grad` for their own ends, except in these.
_CLIPPING = ("torch.nn.utils.clip_grad", "isoshard._training.optim")


@dataclass
class _Watch:
    can_show_zeros: bool  # With a reduction tree, a new `.grad` would end the step.
    # The gradients that the script has seen, by place, each with its count of writes.
    shown: dict[int, tuple[Tensor | None, int]] = field(default_factory=dict)


# Sharded groups that may be keeping gradients.
_watches: "weakref.WeakKeyDictionary[Group, _Watch]" = weakref.WeakKeyDictionary()


def watch(group: Group, *, can_show_zeros: bool) -> None:
    """Call it after switching synchronisation."""
    if not _synchronises(group):
        _patch_dtensor()
        _watches.setdefault(group, _Watch(can_show_zeros))


def end_idle_watches() -> None:
    """They slow every read of `.grad`."""
    for group in list(_watches):
        _kept_by(group)


def _synchronises(group: Group) -> bool:
    behaviour = group.core.behaviour()
    return behaviour.sync_gradients and behaviour.sync_replicas


@functools.cache
def _patch_dtensor() -> None:
    replace(DTensor, "grad", property(_get_grad, _set_grad, lambda shard: _set_grad(shard, None)))
    replace(DTensor, "zero_", _zero)


@never_compiled  # Dynamo would turn its last line into a call of itself.
def _get_grad(shard: DTensor) -> Tensor | None:
    if not torch.compiler.is_compiling() and _watches:
        _show_to_script(shard)
    return _plain_grad.__get__(shard)  # type: ignore[no-any-return]


@never_compiled
def _set_grad(shard: DTensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        _get_grad(shard)
    _plain_grad.__set__(shard, gradient)
    if gradient is None and (group := group_holding(shard)) is not None and group in _watches:
        group.core.note_cleared_gradients([group.store.places[id(shard)]])


def _zero(tensor: DTensor) -> Tensor:
    for group in () if torch.compiler.is_compiling() else list(_watches):
        for place in _kept_by(group):
            gradient = _plain_grad.__get__(group.store.entries[place].stored)
            if gradient is not None and is_same_memory(local_of(gradient), local_of(tensor)):
                group.core.note_cleared_gradients([place])
    return Tensor.zero_(tensor)


def _kept_by(group: Group) -> list[int]:
    kept = group.core.kept_gradients()
    if not kept and _synchronises(group):
        _watches.pop(group, None)
    return kept


def _reader() -> tuple[str, CodeType]:
    """The module and the function that are reading `.grad`."""
    callers = ((frame.f_globals.get("__name__", ""), frame.f_code) for frame in frames())
    outside = ((module, code) for module, code in callers if module not in (__name__, stand_ins.__name__))
    return next((module, code) for module, code in outside if code.co_name not in ("<listcomp>", "<genexpr>"))


@functools.lru_cache(maxsize=64)
def _clears_gradients(code: CodeType) -> bool:
    assigned = (each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_ATTR", "DELETE_ATTR"))
    return not {"zero_", "fill_", "_foreach_zero_"}.isdisjoint(code.co_names) or "grad" in assigned


def _show_to_script(shard: DTensor) -> None:
    """A loop that clears or clips would skip a `.grad` that is `None`, and so gets zeros. Other readers get `None`."""
    if in_backward():
        return
    module, code = _reader()
    is_script = module in _CLIPPING or not module.startswith(("torch.", "isoshard."))
    if not is_script or (group := group_holding(shard)) is None:
        return
    watch, place = _watches.get(group), group.store.places[id(shard)]
    is_none = _plain_grad.__get__(shard) is None
    if watch is None or (place in watch.shown and not is_none) or place not in _kept_by(group):
        return
    if is_none and watch.can_show_zeros and (module in _CLIPPING or _clears_gradients(code)):
        local = local_of(shard)
        dtype = shard.grad_dtype or torch.promote_types(local.dtype, torch.float32)
        with torch.inference_mode(False):
            nothing = torch.full(local.shape, -0.0, dtype=dtype, device=local.device)  # Adding to it changes no bit.
            _plain_grad.__set__(shard, distribute_like(nothing, shard))
    watch.shown[place] = _state_of(shard)
    group.store.check_before_next_pass(functools.partial(_require_unchanged, weakref.ref(group), watch))


def _state_of(shard: Tensor) -> tuple[Tensor | None, int]:
    gradient = _plain_grad.__get__(shard)
    return gradient, 0 if gradient is None else version_of(gradient) + version_of(local_of(gradient))


def _require_unchanged(weak_group: "weakref.ref[Group]", watch: _Watch) -> None:
    shown, watch.shown = watch.shown, {}
    if (group := weak_group()) is None:
        return
    for place in shown.keys() & group.core.kept_gradients():
        entry = group.store.entries[place]
        (gradient, writes), (earlier, earlier_writes) = _state_of(entry.stored), shown[place]
        if gradient is not earlier or writes != earlier_writes:
            raise RuntimeError(
                f"isoshard: the .grad of '{entry.names[0]}' of '{group.store.label}' was changed while synchronisation "
                "was off, and the change cannot reach the gradients that each rank has kept. Clear gradients with "
                "zero_grad, and clip or scale them after a backward with synchronisation on."
            )
