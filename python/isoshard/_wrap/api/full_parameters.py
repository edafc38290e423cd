"""`full_parameters`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from ... import _C
from ..._torch.internals import (
    distribute_like,
    is_marked_as_sharded,
    is_wrapper,
    local_of,
    mark_as_sharded,
    parameter_slots,
)
from ..parameters import stand_ins, subclasses
from ..parameters.entries import Entry
from ..parameters.slots import Slot
from ..runtime.engines import engine_for
from ..runtime.groups import Group
from ..runtime.model import group_holding, named_units, unit_holding
from ..runtime.unit import Forward, Unit, Visit, end_visits
from ..shards.wholes import whole_of


@contextmanager
def full_parameters(module: nn.Module, *, write_back: bool = False) -> Iterator[None]:
    """In this context, the parameters at and under `module` are whole, plain and writable. Enter it on every rank.

    They are copies in the stored dtype, which you may keep. A forward then needs no other rank, and has no backward.
    With `write_back`, the first rank's values are stored at the end, along with new shapes, parameters and modules.
    Otherwise, and after an exception, the stored values stay as they were.
    """
    opened = _Opened(module)
    try:
        opened.show_wholes()
        yield
        if write_back:
            opened.store_wholes()
        else:
            opened.require_same_structure()
    finally:
        opened.close()
    if write_back:
        opened.store_what_is_new()


@dataclass
class _Whole:
    entry: Entry
    group: Group
    parameter: Tensor

    def fits(self) -> bool:
        """Whether its values can go into the stored parameter as that is."""
        stored = self.entry.stored
        is_alike = (self.parameter.shape, self.parameter.dtype) == (stored.shape, stored.dtype)
        return is_alike and not is_wrapper(self.parameter)


_open: list[dict[Tensor, _Whole]] = []


class _Opened:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._units = module, named_units(module)
        holders = filter(None, (unit_holding(stand_ins.stored_for(p)) for p in module.parameters()))
        self.models = list(dict.fromkeys(unit.model for unit in [*self._units, *holders]))
        is_shown = any(parameter in wholes for wholes in _open for parameter in module.parameters())
        if is_shown or any(model.run_opened for model in self.models):
            raise RuntimeError("isoshard: full_parameters is already open for this model. Use one context at a time.")
        self._wholes: dict[Tensor, _Whole] = {}
        self._kept: set[Tensor] = set()  # Those that stay in their slots, to be stored anew.
        self._marked: list[nn.Module] = []
        self._hooks: list[RemovableHandle] = []

    def show_wholes(self) -> None:
        for model in self.models:
            model.link()
            for unit in model.units:
                unit.release()
                if unit.groups[0].store.shows_gathered:
                    raise RuntimeError(f"isoshard: '{unit.label}' is running. Enter full_parameters between steps.")
                unit.notice_replacements()
        wholes = [
            _Whole(entry := group.store.entry_of(stored), group, _copy_whole(entry, group))
            for stored in self._module.parameters()
            if (group := group_holding(stored)) is not None
        ]
        self._wholes = {whole.parameter: whole for whole in wholes}
        _open.append(self._wholes)
        self._hooks = [p.register_hook(_refuse_gradient) for p in self._wholes if p.requires_grad]
        for whole in wholes:
            for slot in whole.entry.slots:
                slot.holder[slot.attribute] = whole.parameter
        for model in self.models:
            model.run_opened = self._run
        self._modules = list(self._module.modules())
        self._outline = _C.outline_of(self._modules)
        self._marked = list(filter(is_marked_as_sharded, self._modules))
        for module in self._marked:
            mark_as_sharded(module, False)

    def require_same_structure(self) -> None:
        is_resized = any(whole.parameter.shape != whole.entry.stored.shape for whole in self._wholes.values())
        if is_resized or _C.outline_of(self._modules) != self._outline:
            raise RuntimeError(
                "isoshard: a module or a shape changed inside full_parameters, and without write_back the parameters "
                "get their old values back. Pass write_back=True."
            )

    @torch.no_grad()
    def store_wholes(self) -> None:
        replaced = {slot.held: whole for whole in self._wholes.values() for slot in whole.entry.slots if _has(slot)}
        in_place = dict.fromkeys([*self._module.parameters(), *replaced])
        for parameter in in_place:
            self._take_first_ranks(parameter, self._wholes.get(parameter) or replaced.get(parameter))
        for whole in filter(_Whole.fits, self._wholes.values()):
            stored, cut = whole.entry.stored, whole.entry.cut
            rows = cut.own_rows(cut.part_of(whole.parameter)) if isinstance(stored, DTensor) else whole.parameter
            local_of(stored).copy_(rows)
            torch.autograd.graph.increment_version(stored)
            stored.requires_grad_(whole.parameter.requires_grad)
        self._kept = {p for p in in_place if p not in self._wholes or not self._wholes[p].fits()}

    def _take_first_ranks(self, parameter: Tensor, whole: _Whole | None) -> None:
        """Ranks may have drawn new rows from different seeds, or left the writing to the first."""
        if isinstance(parameter, DTensor) or any(parameter in unit.ignored_parameters for unit in self._units):
            return
        stored = whole and whole.entry.stored
        if whole is not None and whole.entry.cut.parallel_mesh is not None and isinstance(stored, DTensor):
            engine, device = engine_for(stored.device_mesh), whole.entry.cut.compute_device
        elif whole is not None:
            engine, device = whole.group.engine, whole.entry.cut.compute_device
        elif self.models:
            engine, device = self.models[0].root.engine, self.models[0].root.device
        else:
            return
        for part in subclasses.plain_parts(parameter):
            travelling = part.detach().as_subclass(Tensor).to(device)
            engine.broadcast("the end of full_parameters", [travelling])
            if travelling.device != part.device:
                part.copy_(travelling)

    def store_what_is_new(self) -> None:
        for model in self.models:
            model.link(anew=True)
        # An optimizer that holds a parameter which was resized in place goes on with the new one.
        for whole in self._wholes.values():
            if whole.parameter in self._kept:
                stand_ins.mark(whole.entry.stored, stand_ins.stored_for(whole.parameter))
            else:
                stand_ins.mark(whole.parameter, whole.entry.stored)

    def close(self) -> None:
        for model in self.models:
            model.run_opened = None
        for module in self._marked:
            mark_as_sharded(module)
        for whole in self._wholes.values():
            for slot in whole.entry.slots:
                if _has(slot) and slot.held not in self._kept and slot.held not in self._wholes:
                    slot.holder[slot.attribute] = whole.entry.stored
        holders = [parameter_slots(module) for module in self._module.modules()]
        for holder in holders + [slot.holder for whole in self._wholes.values() for slot in whole.entry.slots]:
            for name, held in holder.items():
                if held in self._wholes and held not in self._kept:
                    holder[name] = self._wholes[held].entry.stored
        for hook in self._hooks:
            hook.remove()
        _open[:] = [each for each in _open if each is not self._wholes]

    def _run(self, unit: Unit, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if unit not in self._units:
            raise RuntimeError(
                f"isoshard: '{unit.label}' ran while full_parameters was open for only a part of its model. Pass "
                "full_parameters the module that you call."
            )
        visits: list[Visit] = []
        try:
            for each in unit.with_lenders():
                for entry in each.entries:
                    _cast_for_forward(entry, each, visits)
            arguments = unit.cast_inputs(args, kwargs)
            output = forward(*arguments.args, **arguments.kwargs)
            return arguments.give_back(output, unit.policy.output_dtype, unit.label)
        finally:
            end_visits(visits)


def _has(slot: Slot) -> bool:
    return slot.holder.get(slot.attribute) is not None


@torch.no_grad()
def _copy_whole(entry: Entry, group: Group) -> Tensor:
    stored, local = entry.stored, local_of(entry.stored)
    if not isinstance(stored, DTensor):
        return copy.deepcopy(stored)
    if is_wrapper(local) and not stored.requires_grad:  # Quantized.
        group.core.gather()
        try:
            return nn.Parameter(copy.deepcopy(local_of(cast(Tensor, entry.gathered)).detach()), requires_grad=False)
        finally:
            group.core.release()
    whole = whole_of(distribute_like(subclasses.as_plain(local), stored))
    if entry.strides and entry.cut.parallel_mesh is None:
        whole = whole.new_empty_strided(whole.shape, entry.strides).copy_(whole)
    return subclasses.as_parameter_like(entry.plain_class, whole, stored).requires_grad_(stored.requires_grad)


def _cast_for_forward(entry: Entry, unit: Unit, visits: list[Visit]) -> None:
    """As the gathered copy would be."""
    cut, casts = entry.cut, {}
    for slot in filter(_has, entry.slots):
        if (held := slot.held) not in casts:
            keeps_dtype = is_wrapper(held) or subclasses.holds_packed_bits(held)
            moved = held if keeps_dtype else held.to(unit.device, unit.compute_dtype_of(entry))
            is_parallel = cut.parallel_mesh is not None and not is_wrapper(moved)
            casts[held] = cut.for_forward(cut.part_of(moved), held.shape) if is_parallel else moved
        if casts[held] is not held:
            visits.append((slot, held))
            slot.holder[slot.attribute] = casts[held]


def _refuse_gradient(gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        "isoshard: a backward reached a parameter inside full_parameters, where its gradient would be lost. Train "
        "outside the context."
    )
