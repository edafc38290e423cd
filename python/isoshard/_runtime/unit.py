"""Ties a unit of the engine to the modules that it was made from."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from .. import _C
from .._compat.torch_internals import is_fake, is_wrapper, not_traced, outside_transforms, parameter_slots
from .._parameters import visitors
from .._parameters.entries import Entry
from .._parameters.placing import Placing
from .._parameters.slots import Slot, SlotKey, plain_name, slots_in, walk
from .._parameters.store import ModuleStore
from .._precision import lookups
from .._precision.policies import precision_of
from . import fake_tensors, transforms
from .engines import engine_for, group_of, lend_subgroups
from .trees import cast_floats, map_tensors, tensors_in

# A slot, and what it held before a forward put that into the form that it computes with.
Visit = tuple[Slot, Tensor]

UNIT_ATTRIBUTE = "_isoshard_unit"


def unit_of(module: nn.Module) -> "Unit | None":
    return vars(module).get(UNIT_ATTRIBUTE)


def is_wrapped(module: nn.Module) -> bool:
    return unit_of(module) is not None or isinstance(module, fsdp.FSDPModule)


class Owner(Protocol):
    """What a unit asks of the model that it belongs to."""

    root: "Unit"

    def link(self) -> None: ...
    def prepare_for(self, unit: "Unit") -> None: ...


class Observer(Protocol):
    """Hears of every forward of every unit."""

    def before_forward(self, unit: "Unit", module: nn.Module) -> Any: ...
    def after_forward(self, token: Any, output: Any) -> None: ...


class Unit:
    model: Owner  # A `Model` sets it.
    observer: ClassVar[Observer | None] = None  # Reproducible mode's.
    count_made: ClassVar[int] = 0

    def __init__(
        self,
        modules: Sequence[nn.Module],
        placing: Placing,
        policy: fsdp.MixedPrecisionPolicy,
        ignored_params: Iterable[nn.Parameter],
    ) -> None:
        self.modules = list(modules)
        self.policy = policy
        self.reshards_if_nested = False
        label = ", ".join(type(module).__name__ for module in modules)
        self._precision = precision_of(policy)
        self.group = group_of(placing.mesh)
        lend_subgroups(placing.mesh)
        self._device = placing.cut.compute_device
        self.engine = engine_for(placing.mesh, device=self._device)
        self.store = ModuleStore(label, placing, policy)
        self.core = _C.Unit(
            self.engine, label, self.store, placing.is_replicated, self._precision, placing.replicas, self._device
        )
        self._still_to_run: set[nn.Module] = set()
        self.is_fake = self.is_reproducible = False
        self._fakes_held: list[Visit] = []

        self._ignored = set(ignored_params)
        self._ignored_slots: dict[SlotKey, Slot] = {}
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._tables: list[nn.Module] = []
        self.buffer_holders: list[nn.Module] = []

        self.take_parameters()
        Unit.count_made += 1
        for module in modules:
            vars(module)[UNIT_ATTRIBUTE] = self
            module.register_load_state_dict_post_hook(functools.partial(Unit._after_loading, self))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "isoshard: a wrapped module cannot be copied or pickled. Copy it before wrapping, or use its state_dict()."
        )

    def configure(self, **changes: object) -> None:
        """Sets fields of the engine's `Behaviour`."""
        behaviour = self.core.behaviour()
        for name, value in changes.items():
            setattr(behaviour, name, value)
        self.core.set_behaviour(behaviour)
        synchronises = behaviour.sync_gradients and behaviour.sync_replicas
        if behaviour.divide_factor == 1 and not synchronises and not self.is_reproducible:
            _warn_of_local_accumulation()

    @not_traced
    def run(self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Ctrl-C can land anywhere, so the engine knows whether this call is open: by the list's address.
        visits: list[Visit] = []
        observer, token, output = Unit.observer, None, None
        try:
            token = observer and observer.before_forward(self, module)
            args, kwargs = self._enter(args, kwargs, visits)
            output = self._leave(module, forward(*args, **kwargs))
            return output
        except BaseException:
            self.core.abandon_forward(id(visits))
            raise
        finally:
            _end_visits(visits)
            _end_visits(self._fakes_held)
            if observer:
                observer.after_forward(token, output)

    def cast_parameters(self) -> dict[Tensor, torch.dtype]:
        """The compute dtype of each parameter that the policy casts."""
        dtypes = {entry.stored: self._compute_dtype_of(entry) for entry in self.store.entries}
        return {stored: dtype for stored, dtype in dtypes.items() if dtype != stored.dtype}

    def gather(self) -> None:
        self.model.link()
        if self.is_fake:
            return self._show_fake_copies(self._fakes_held)
        self.core.gather()
        self._give_out_sinks()

    def start_gather(self) -> None:
        self.model.link()
        if not self.is_fake:
            self.core.start_gather()

    def finish_gather(self) -> None:
        """It does nothing if a forward or `release` has come since `start_gather`."""
        if self.is_fake:
            self.gather()
        elif self.core.finish_gather():
            self._give_out_sinks()

    def release(self) -> None:
        _end_visits(self._fakes_held)
        self.core.release()

    @torch.compiler.disable
    def _enter(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], visits: list[Visit]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._device.type != "cpu" and self.model.root is self:
            args, kwargs = map_tensors(lambda tensor: tensor.to(self._device), (args, kwargs))
        if self.policy.cast_forward_inputs:
            args, kwargs = cast_floats(self.policy.param_dtype, (args, kwargs))
        with outside_transforms():
            self.model.prepare_for(self)
            if self.is_fake:
                self._show_fake_copies(visits)
                return args, kwargs
            self.core.before_forward(id(visits))
            self._give_out_sinks()
        for entry in self.store.entries:
            shown = entry.stored if entry.gathered is None else entry.gathered
            for slot in entry.slots:
                if (held := slot.holder.get(slot.attribute)) is not shown and held is not None:
                    visits.append((slot, held))
                    slot.holder[slot.attribute] = shown if held is entry.stored else self._welcome(held, entry)
        return args, kwargs

    def _show_fake_copies(self, visits: list[Visit]) -> None:
        for entry in self.store.entries:
            copy = fake_tensors.gathered_copy(entry, self._compute_dtype_of(entry), self._device)
            for slot in entry.slots:
                if slot.holder.get(slot.attribute) is entry.stored:
                    visits.append((slot, entry.stored))
                    slot.holder[slot.attribute] = copy

    def _welcome(self, visitor: Tensor, entry: Entry) -> Tensor:
        divisor = self.core.behaviour().divide_factor or self.store.placing.mesh.size()
        return visitors.for_forward(visitor, entry, self._compute_dtype_of(entry), divisor)

    def _compute_dtype_of(self, entry: Entry) -> torch.dtype:
        return entry.compute_dtype or self._precision.compute_dtype(entry.names, entry.stored.dtype)

    @torch.compiler.disable
    def _leave(self, module: nn.Module, output: Any) -> Any:
        if self.is_fake:
            return cast_floats(self.policy.output_dtype, output)
        # A list stays gathered until each of its modules has run.
        self._still_to_run = (self._still_to_run or set(self.modules)) - {module}
        more_follows = bool(self._still_to_run)
        if transforms.is_active():
            return cast_floats(self.policy.output_dtype, transforms.end_forward(self.core, output, more_follows))
        tensors = tensors_in(output)
        results = self.core.after_forward(tensors, more_follows)
        if any(result is not tensor for result, tensor in zip(results, tensors, strict=True)):
            replacements = iter(results)
            output = map_tensors(lambda _: next(replacements), output)
        return cast_floats(self.policy.output_dtype, output)

    def _give_out_sinks(self) -> None:
        for table in self._tables:
            lookups.connect(table, self.core)

    def take_parameters(self) -> None:
        owned = [entry for module in self.modules for entry in walk(module, is_wrapped)]
        slots = slots_in(owned, self._is_ignored)
        choose_dtype = getattr(self.policy, "param_dtype_override_fn", None)
        known = {slot.key for slot in self.store.slots}
        chosen = {s.key: choose_dtype(s.holder[s.attribute]) for s in slots if choose_dtype and s.key not in known}
        self.store.take(slots, self._name_of)
        self.is_fake = any(is_fake(entry.stored) for entry in self.store.entries)
        for entry in self.store.entries:
            entry.compute_dtype = chosen.get(entry.slots[0].key, entry.compute_dtype)

        modules = list(dict.fromkeys(module for _, module in owned))
        self._tables = [module for module in modules if lookups.is_table(module)]
        self.buffer_holders = [module for module in modules if next(module.buffers(recurse=False), None) is not None]
        for table in self._tables:
            lookups.intercept(table)
        for module in modules:
            self._move_buffers(module)
            if module not in self._hooked and (module in self.modules or parameter_slots(module)):
                self._hooked.add(module)
                module.register_state_dict_pre_hook(functools.partial(Unit._before_saving, self))
                module.register_state_dict_post_hook(functools.partial(Unit._after_saving, self))
                module.register_load_state_dict_pre_hook(functools.partial(Unit._before_loading, self))

    def _is_ignored(self, slot: Slot) -> bool:
        """A slot stays ignored when its parameter is replaced."""
        if slot.holder[slot.attribute] in self._ignored:
            self._ignored_slots[slot.key] = slot
        return slot.key in self._ignored_slots

    def _name_of(self, slot: Slot) -> str | None:
        for root in self.modules:
            for path, module in root.named_modules():
                if module is slot.module():
                    return plain_name(f"{path}.{slot.attribute}")
        return None

    def _move_buffers(self, module: nn.Module) -> None:
        for buffer in module.buffers(recurse=False):
            if not buffer.is_meta and buffer.device != self._device:
                buffer.data = buffer.data.to(self._device)

    def _before_saving(self, *_: object) -> None:
        self.core.release()

    def _after_saving(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        """A unit that is running stays gathered, as when a hook or a signal's handler saves."""
        for name, shown in parameter_slots(module).items():
            if shown is not None and prefix + name in state and (stored := self.store.stored_behind(shown)) is not None:
                state[prefix + name] = stored if state[prefix + name] is shown else stored.detach()

    def _before_loading(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        self.core.release()
        for name, parameter in parameter_slots(module).items():
            value = state.get(prefix + name)
            if not isinstance(value, Tensor) or is_wrapper(value) or not isinstance(parameter, DTensor):
                continue
            if value.shape == parameter.shape and (cut := self.store.cuts.get((id(parameter_slots(module)), name))):
                state[prefix + name] = cut.shard(value)

    def _after_loading(self, *_: object) -> None:
        self.store.notice_replacements()
        self.core.note_loaded()


def _end_visits(visits: list[Visit]) -> None:
    for slot, held in visits:
        slot.holder[slot.attribute] = held
    visits.clear()


@functools.cache
def _warn_of_local_accumulation() -> None:
    warnings.warn(
        "isoshard: with gradient synchronisation off, each rank adds up its own micro-batches first. The sum is right "
        "to rounding and repeats from run to run, but its bits depend on the number of ranks.",
        stacklevel=4,
    )
