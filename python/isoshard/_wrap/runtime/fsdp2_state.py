"""A unit, as FSDP2's private state, for trainers that read that.

Every answer is true of the unit. What would not be is an `AttributeError` that names the attribute.
"""

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from torch import nn
from torch.distributed import fsdp

from ..._torch.internals import FSDPState, mesh_info_for, register_state, replicate_namespaces
from ..parameters.entries import Entry
from . import clearing
from .groups import Group
from .handles import ReductionHandle
from .unit import Unit, unit_of


class _View:
    _kind = ""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"isoshard: FSDP2's private {self._kind}.{name} has no counterpart here. Use FSDPModule's public methods. "
            "docs/migrating.md lists the private names that work."
        )

    def __setattr__(self, name: str, value: object) -> None:
        if getattr(getattr(type(self), name, None), "fset", None) is None:
            raise AttributeError(
                f"isoshard: setting FSDP2's private {self._kind}.{name} would have no effect. Use FSDPModule's public "
                "methods, or the arguments of fully_shard."
            )
        object.__setattr__(self, name, value)


class CommContext(_View):
    """Only its identity means anything: a model has one, and its reductions wait for no other model's."""

    _kind = "FSDPCommContext"


class StateContext(_View):
    _kind = "FSDPStateContext"
    _unit: Unit

    @property
    def all_states(self) -> list[Any]:
        return [state_of(unit.modules[0]) for unit in self._unit.model.units]


class Parameter(_View):
    _kind = "FSDPParam"

    def __init__(self, entry: Entry, unit: Unit) -> None:
        slot, dtype = entry.slots[0], unit.compute_dtype_of(entry)
        super().__init__(
            sharded_param=entry.stored,
            orig_dtype=entry.stored.dtype,
            param_dtype=None if dtype == entry.stored.dtype else dtype,
            _module_info=SimpleNamespace(module=slot.module(), param_name=slot.attribute),
        )


def _behaviour(field: str, convert: Callable[[Any], object] = bool) -> Any:
    def write(view: "ParameterGroup", value: object) -> None:
        # With one replica there is nothing to leave apart.
        is_moot = field == "sync_replicas" and view._group.store.placing.replicas == 1
        view._group.configure(**{field: is_moot or convert(value)})
        clearing.note_synchronisation(view._unit)

    return property(lambda view: getattr(view._group.core.behaviour(), field), write)


class ParameterGroup(_View):
    _kind = "FSDPParamGroup"
    _unit: Unit
    _group: Group

    reshard_after_backward = _behaviour("reshard_after_backward")
    unshard_in_backward = _behaviour("gather_in_backward")
    reduce_grads = _behaviour("sync_gradients")
    all_reduce_grads = _behaviour("sync_replicas")
    gradient_divide_factor = _behaviour("divide_factor", lambda factor: None if factor is None else float(factor))

    @property
    def fsdp_params(self) -> list[Parameter]:
        return [Parameter(entry, self._unit) for entry in self._group.store.entries]

    @property
    def mesh_info(self) -> Any:
        cut = self._group.store.placing.cut
        return mesh_info_for(cut.mesh, None) if not cut.is_uncut else self.__getattr__("mesh_info")

    @property
    def is_unsharded(self) -> bool:
        return self._group.store.shows_gathered

    @property
    def _all_gather_result(self) -> None:
        """The engine drops a prefetch that goes unused, so none is ever left for a trainer to clear."""

    def reshard(self) -> None:
        self._group.core.release()

    def post_backward(self) -> None:
        """Starts to exchange what waits in the whole model."""
        ReductionHandle(self._unit)


class State(_View, FSDPState):  # type: ignore[misc]
    _kind = "FSDPState"
    _unit: Unit
    _group_views: list[ParameterGroup]
    _own_comm_ctx: CommContext

    @property
    def _is_root(self) -> bool:
        return self._unit.model.root is self._unit

    @property
    def _comm_ctx(self) -> Any:
        return self._own_comm_ctx if self._is_root else state_of(self._unit.model.root.modules[0])._comm_ctx

    @property
    def _fsdp_param_groups(self) -> list[ParameterGroup]:
        return [view for view in self._group_views if view.fsdp_params]

    @property
    def _fsdp_param_group(self) -> ParameterGroup | None:
        if len(groups := self._fsdp_param_groups) > 1:
            raise AssertionError(f"isoshard: '{self._unit.label}' has several groups. Read _fsdp_param_groups.")
        return groups[0] if groups else None

    @property
    def _modules_to_run_forward(self) -> set[nn.Module]:
        return self._unit.still_to_run

    def _lazy_init(self) -> None:
        self._unit.model.link()

    def _post_forward(self, module: nn.Module, input: object, output: Any) -> Any:
        """Ends the forward of a list of which some modules have not run."""
        if output is not None:
            self.__getattr__("_post_forward with an output")
        if self._unit.core.behaviour().reshard_after_forward:
            self._unit.release()

    def _root_post_backward_final_callback(self) -> None:
        ReductionHandle(self._unit).wait()


# Torch's own would work on state that is not there.
for _name in vars(FSDPState).keys() - vars(State).keys():
    if not _name.startswith("__"):
        setattr(State, _name, property(operator.methodcaller("__getattr__", _name)))


def register(unit: Unit) -> None:
    """Makes each of torch's ways to a module's state find this one."""
    if unit.placing.is_replicated:
        return
    _redirect_stock_lookups()
    about = {"mp_policy": unit.policy, "modules": tuple(unit.modules), "device": unit.device}
    state = State(
        _unit=unit,
        _group_views=[ParameterGroup(_unit=unit, _group=group, **about) for group in unit.groups],
        _state_ctx=StateContext(_unit=unit),
        _own_comm_ctx=CommContext(),
        **{f"_{name}": value for name, value in about.items()},
    )
    unit.fsdp2_state = state
    for module in unit.modules:
        register_state(module, state)


_stock_functions: list[Any] = [fsdp.fully_shard, replicate_namespaces()[1][0].replicate]


def state_of(module: nn.Module, stock_lookup: Callable[[nn.Module], Any] = _stock_functions[0].state) -> Any:
    """`fully_shard.state`."""
    unit = unit_of(module)
    return stock_lookup(module) if unit is None else unit.fsdp2_state


@functools.cache
def _redirect_stock_lookups() -> None:
    """Trainers, and torch's own pipelines, may have imported FSDP2's functions for that alone."""
    for function in _stock_functions:
        function.state = functools.partial(state_of, stock_lookup=function.state)
