"""Ties a unit of the engine to the modules that it was made from."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import fsdp

from ... import _C
from ..._torch.internals import in_forward_mode, in_transform, is_fake, not_traced, outside_transforms, parameter_slots
from ..._torch.pytrees import cast_float, map_tensors, tensors_in
from ..parameters import visitors
from ..parameters.entries import Entry
from ..parameters.placing import Placing
from ..parameters.slots import Slot, SlotKey, slots_in, walk
from ..parameters.stand_ins import stored_for
from ..parameters.store import store_of
from ..parameters.unshared import shared_buffers
from ..precision import lookups
from ..precision.policies import precision_of
from . import buckets, fake_tensors, listeners, state_dicts, transforms
from .arguments import Arguments
from .groups import Group

# A slot, and what it held before a forward put that into the form that it computes with.
Visit = tuple[Slot, Tensor]
Forward = Callable[..., Any]

UNIT_ATTRIBUTE = "_isoshard_unit"


def unit_of(module: nn.Module) -> "Unit | None":
    return vars(module).get(UNIT_ATTRIBUTE)


def is_wrapped(module: nn.Module) -> bool:
    return unit_of(module) is not None or isinstance(module, fsdp.FSDPModule)


class Owner(Protocol):
    """What a unit asks of the model that it belongs to."""

    root: "Unit"
    units: "list[Unit]"
    # While `full_parameters` has the model open, this runs each forward in the engine's place.
    run_opened: "Callable[[Unit, Forward, tuple[Any, ...], dict[str, Any]], Any] | None"

    def link(self, *, anew: bool = False) -> None: ...
    def settle_ties(self) -> None: ...
    def prepare_for(self, unit: "Unit") -> None: ...


class Unit:
    model: Owner  # A `Model` sets it.
    count_made: ClassVar[int] = 0

    def __init__(
        self,
        modules: Sequence[nn.Module],
        placing: Placing,
        policy: fsdp.MixedPrecisionPolicy,
        ignored_params: Iterable[nn.Parameter],
    ) -> None:
        """The modules do not change until `attach`."""
        self.modules = list(modules)
        self.placing = placing
        self.policy = policy
        self.device = placing.cut.compute_device
        self._precision = precision_of(policy)
        self._ignored = set(ignored_params)
        self._ignored_slots: dict[SlotKey, Slot] = {}

        label = ", ".join(type(module).__name__ for module in modules)
        placings = [placing, *(placing.on_mesh_of(slot.held) for slot in self.own_slots())]
        self.groups = [Group(label, each, policy) for each in dict.fromkeys(placings)]
        self.engine = self.groups[0].engine
        self._buckets = buckets.choose(self.engine, self.own_slots()) if placing.is_replicated else {}
        for _ in range(max(self._buckets.values(), default=0)):
            self.groups.append(Group(label, placing, policy))
        for group in self.groups if self._buckets else ():
            group.store.take_with_siblings = weakref.WeakMethod(self._take_tied_parameters)
        self.core = _C.Unit(label, [group.options for group in self.groups])
        for index, group in enumerate(self.groups):
            group.core = self.core.group(index)

        self.reshards_if_nested = False
        self.broadcasts_buffers = True
        self.is_fake = False
        self.fsdp2_state: Any = None
        self.zeroes_gradients = False  # Those of its outputs.
        self.still_to_run: set[nn.Module] = set()
        # These record weights that are tied across units: see ties.py.
        self.lent: dict[SlotKey, Slot] = {}
        self.lenders: dict[SlotKey, Unit] = {}

        self._fakes_held: list[Visit] = []
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._tables: list[nn.Module] = []
        self.buffer_holders: list[nn.Module] = []

    def attach(self) -> None:
        self.take_parameters()
        Unit.count_made += 1
        for module in self.modules:
            vars(module)[UNIT_ATTRIBUTE] = self
            module.register_load_state_dict_post_hook(state_dicts.Hook(self._after_loading))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "isoshard: a sharded module cannot be pickled, and cannot be copied. Copy it before wrapping, or use its "
            "state_dict()."
        )

    @property
    def label(self) -> str:
        return self.groups[0].store.label

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.store.entries]

    @property
    def ignored_parameters(self) -> list[nn.Parameter]:
        return [slot.held for slot in self._ignored_slots.values() if slot.holder.get(slot.attribute) is not None]

    def shared_buffers(self) -> list[Tensor]:
        return [buffer for module in self.buffer_holders for buffer in shared_buffers(module)]

    def configure(self, **changes: object) -> None:
        """Sets fields of the engine's `Behaviour`, for every group."""
        for group in self.groups:
            group.configure(**changes)
        self.warn_if_accumulating_locally()

    def warn_if_accumulating_locally(self) -> None:
        behaviour = self.core.behaviour()
        synchronises = behaviour.sync_gradients and behaviour.sync_replicas
        if behaviour.divide_factor == 1 and not synchronises and not self.core.is_reproducible:
            _warn_of_local_accumulation()

    @not_traced
    def run(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.model.run_opened is not None:
            return self.model.run_opened(self, forward, args, kwargs)
        # Ctrl-C can land anywhere, so the engine knows whether this call is open: by the list's address.
        visits: list[Visit] = []
        tokens, output = dict.fromkeys(listeners.of_units), None
        try:
            for listener in tokens:
                tokens[listener] = listener.before_forward(self, module)
            arguments = self._enter(args, kwargs, visits)
            for lender in self.with_lenders()[1:] if self.lenders else ():
                forward = functools.partial(lender.lend_to, forward)
            output = self._leave(module, forward(*arguments.args, **arguments.kwargs), arguments)
            return output
        except BaseException:
            self.core.abandon_forward(id(visits))
            raise
        finally:
            end_visits(visits)
            end_visits(self._fakes_held)
            for listener, token in tokens.items():
                listener.after_forward(token, output)

    @not_traced
    def lend_to(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the forward of a unit under this one, which may have been called alone, with this one gathered."""
        visits: list[Visit] = []
        try:
            self._show(visits)
            return self._end_forward(forward(*args, **kwargs), more_follows=False)
        except BaseException:
            self.core.abandon_forward(id(visits))
            raise
        finally:
            end_visits(visits)

    def with_lenders(self) -> "list[Unit]":
        """All that must be gathered for its modules to show whole parameters."""
        return [self, *dict.fromkeys(self.lenders.values())]

    def cast_parameters(self) -> dict[Tensor, torch.dtype]:
        """The compute dtype of each parameter that the policy casts."""
        dtypes = {entry.stored: self.compute_dtype_of(entry) for entry in self.entries}
        return {stored: dtype for stored, dtype in dtypes.items() if dtype != stored.dtype}

    def compute_dtype_of(self, entry: Entry) -> torch.dtype:
        return entry.compute_dtype or self._precision.compute_dtype(entry.names, entry.stored.dtype)

    def cast_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        dtype = self.policy.param_dtype if self.policy.cast_forward_inputs else None
        moves = self.device.type != "cpu" and self.model.root is self

        def convert(tensor: Tensor) -> Tensor:
            tensor = tensor.to(self.device) if moves else tensor
            return tensor if dtype is None else cast_float(dtype, tensor)

        return Arguments(args, kwargs, convert if moves or dtype or self.policy.output_dtype else None)

    def gather(self) -> None:
        self.model.link()
        if self.is_fake:
            return self._show_fake_copies(self._fakes_held)
        self.core.gather()
        self._prepare_gathered()

    def finish_gather(self) -> None:
        """It does nothing if a forward or `release` has come since the gather was started."""
        if self.is_fake:
            self.gather()
        elif self.core.finish_gather():
            self._prepare_gathered()

    def release(self) -> None:
        end_visits(self._fakes_held)
        self.core.release()

    @torch.compiler.disable
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any], visits: list[Visit]) -> Arguments:
        arguments = self.cast_inputs(args, kwargs)
        with outside_transforms():
            self.model.prepare_for(self)
        for listener in listeners.of_models if self.model.root is self else ():
            listener.before_forward(self, (args, kwargs))
        self._show_uncompiled(visits)
        return arguments

    def _show_uncompiled(self, visits: list[Visit]) -> None:
        with outside_transforms():
            if self.is_fake:
                return self._show_fake_copies(visits)
            self.core.before_forward(id(visits))
            self._prepare_gathered()
        for group in self.groups:
            for entry in () if group.store.table().shows_what_computes() else group.store.entries:
                shown = entry.stored if entry.gathered is None else entry.gathered
                for slot in entry.slots:
                    if (held := slot.holder.get(slot.attribute)) is not shown and held is not None:
                        visits.append((slot, held))
                        slot.holder[slot.attribute] = (
                            shown if held is entry.stored else self._gather_visitor(held, entry, group)
                        )

    _show = torch.compiler.disable(_show_uncompiled)

    def _show_fake_copies(self, visits: list[Visit]) -> None:
        for entry in self.entries:
            copy = fake_tensors.gathered_copy(entry, self.compute_dtype_of(entry), self.device)
            for slot in entry.slots:
                if slot.holder.get(slot.attribute) is entry.stored:
                    visits.append((slot, entry.stored))
                    slot.holder[slot.attribute] = copy

    def _gather_visitor(self, visitor: Tensor, entry: Entry, group: Group) -> Tensor:
        divisor = group.core.behaviour().divide_factor or group.engine.ranks
        return visitors.for_forward(visitor, entry, self.compute_dtype_of(entry), divisor)

    @torch.compiler.disable
    def _leave(self, module: nn.Module, output: Any, arguments: Arguments) -> Any:
        # A list stays gathered until each of its modules has run.
        self.still_to_run = (self.still_to_run or set(self.modules)) - {module}
        output = self._end_uncompiled(output, more_follows=bool(self.still_to_run))
        for tensor in tensors_in(output) if self.zeroes_gradients else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(torch.zeros_like)
        output = arguments.give_back(output, self.policy.output_dtype, self.label)
        for listener in listeners.of_models if self.model.root is self else ():
            listener.after_forward(output)
        return output

    def _end_uncompiled(self, output: Any, more_follows: bool) -> Any:
        if self.is_fake:
            return output
        if in_transform() or in_forward_mode():
            return transforms.end_forward(self.core, output, more_follows)
        tensors = tensors_in(output)
        results = self.core.after_forward(tensors, more_follows)
        if all(result is tensor for result, tensor in zip(results, tensors, strict=True)):
            return output
        replacements = iter(results)
        return map_tensors(lambda _: next(replacements), output)

    _end_forward = torch.compiler.disable(_end_uncompiled)

    def _prepare_gathered(self) -> None:
        for table in self._tables:
            lookups.connect(table, self.core)
        for group in self.groups:
            group.store.annotate_gathered()

    def own_slots(self) -> list[Slot]:
        """Those in its modules, and in none of the units under it."""
        return slots_in([pair for module in self.modules for pair in walk(module, is_wrapped)], self._is_ignored)

    def take_parameters(self) -> None:
        slots = [slot for slot in self.own_slots() if slot.key not in self.lenders and not self._awaits_lender(slot)]
        if self.lent:
            everything = [pair for module in self.modules for pair in walk(module, lambda _: False)]
            slots += slots_in(everything, lambda slot: slot.key not in self.lent)
        known = {key: group for group in self.groups for key in group.store.cuts}
        choose_dtype = getattr(self.policy, "param_dtype_override_fn", None)
        chosen = {slot.key: choose_dtype(slot.held) for slot in slots if choose_dtype and slot.key not in known}
        if self.placing.is_replicated:
            homes = buckets.homes_of(slots, self.groups, self._buckets)
        else:
            homes = [known.get(slot.key) or self._group_for(slot) for slot in slots]
        for group in self.groups:
            group.store.take([slot for slot, home in zip(slots, homes, strict=True) if home is group])
        self.is_fake = any(is_fake(entry.stored) for entry in self.entries)
        for entry in self.entries:
            entry.compute_dtype = chosen.get(entry.slots[0].key, entry.compute_dtype)
        self._take_modules()

    def _take_tied_parameters(self, store: object) -> bool:
        """One bucket has found a parameter of that store in its own slots."""
        if is_sibling := any(group.store is store for group in self.groups):
            self.take_parameters()
        return is_sibling

    def _take_modules(self) -> None:
        owned = dict.fromkeys(child for module in self.modules for _, child in walk(module, is_wrapped))
        lent = dict.fromkeys(filter(None, (slot.module() for slot in self.lent.values())))
        tables = [module for module in owned | lent if lookups.is_table(module)]
        self._tables = [table for table in tables if (id(parameter_slots(table)), "weight") not in self.lenders]
        self.buffer_holders = [module for module in owned if next(module.buffers(recurse=False), None) is not None]
        for table in tables:
            lookups.intercept(table)
        for buffer in (buffer for module in self.buffer_holders for buffer in module.buffers(recurse=False)):
            if not buffer.is_meta and buffer.device != self.device:
                buffer.data = buffer.data.to(self.device)
        for module in owned | lent:
            if module not in self._hooked and (module in self.modules or parameter_slots(module)):
                self._hooked.add(module)
                state_dicts.watch(module, self.core, {group.store for group in self.groups})

    def _group_for(self, slot: Slot) -> Group:
        if len(self.groups) == 1 and self.placing.choose is None:
            return self.groups[0]
        store = store_of(stored_for(slot.held))
        placing = self.placing.on_mesh_of(slot.held) if store is None else store.placing
        if group := next((group for group in self.groups if group.store.placing == placing), None):
            return group
        raise NotImplementedError(
            f"isoshard: shard_placement_fn gave '{slot.names[0]}', which is new in '{self.label}', a mesh that none "
            "of that unit's parameters had. Add the parameter before wrapping."
        )

    def _awaits_lender(self, slot: Slot) -> bool:
        """Its parameter is another unit's, and no unit around both has been made yet."""
        store = store_of(stored_for(slot.held))
        return store is not None and not any(own.store is store or slot.key in own.store.cuts for own in self.groups)

    def _is_ignored(self, slot: Slot) -> bool:
        """A slot stays ignored when its parameter is replaced."""
        if slot.held in self._ignored:
            self._ignored_slots[slot.key] = slot
        return slot.key in self._ignored_slots

    def notice_replacements(self) -> None:
        if self.model.run_opened is None:
            self.model.settle_ties()
            for group in self.groups:
                group.store.notice_replacements()

    def _after_loading(self, *_: object) -> None:
        self.notice_replacements()
        self.core.note_loaded()


def end_visits(visits: list[Visit]) -> None:
    for slot, held in visits:
        slot.holder[slot.attribute] = held
    visits.clear()


@functools.cache
def _warn_of_local_accumulation() -> None:
    warnings.warn(
        "isoshard: with gradient synchronisation off, each rank adds up its own micro-batches first. The sum is right "
        "to rounding and repeats from run to run, but its bits depend on the number of ranks.",
        stacklevel=5,
    )
