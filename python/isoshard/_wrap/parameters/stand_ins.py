"""Tensors that a script takes for a unit's parameter: its gathered copy, and what it was before sharding.

A script keeps them in lists, and later clips, updates or averages through those. So one with no values of its own
takes a class that passes everything on to the stored parameter. A forward always sees its copy's own class.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..._torch.internals import drop_values, set_class, with_real_tensors
from ..._torch.patching import replace
from ..._torch.pytrees import map_tensors

_STORED = "_isoshard_stored"
_SHARD = "_isoshard_shard"
_HASH = "_isoshard_hash"

# By `id`. A copy cannot say this in an attribute, since it shares those with the stored parameter.
_stored_by_copy: dict[int, tuple[Tensor, "weakref.ref[Tensor]"]] = {}


def stored_for(tensor: Tensor) -> Tensor:
    """The parameter that holds the values and gets the gradient."""
    if (known := _stored_by_copy.get(id(tensor))) is not None:
        tensor = known[0]
    while isinstance(tensor, _Forwarding):
        tensor = vars(tensor)[_STORED]
    return tensor


def resolved(tensor: Tensor) -> Tensor:
    """As `stored_for`, but a copy that is gathered stays itself."""
    return stored_for(tensor) if isinstance(tensor, _Forwarding) else tensor


def users_attributes(tensor: Tensor) -> dict[str, object]:
    return {key: value for key, value in vars(tensor).items() if key not in (_STORED, _SHARD, _HASH)}


def is_shard(tensor: Tensor) -> bool:
    """It stays so after its model has been deleted."""
    return _SHARD in vars(tensor)


class _Forwarding:
    __slots__ = ()

    def __getattribute__(self: Any, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else getattr(stored_for(self), name)

    def __setattr__(self: Any, name: str, value: object) -> None:
        object.__setattr__(self, name, value) if name.startswith("__") else setattr(stored_for(self), name, value)

    def __delattr__(self: Any, name: str) -> None:
        delattr(stored_for(self), name)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(stored_for(self), memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return stored_for(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_tensors(resolved, (args, kwargs or {}))
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "got mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise RuntimeError(
                "isoshard: a parameter that was taken before fully_shard, or while its unit was gathered, now stands "
                "for its shard, and an operator mixed that with a plain tensor. If the weight is tied, wrap both of "
                "its modules in one unit. Make averages and other copies of it after wrapping and reshard(), or use "
                "its full_tensor()."
            ) from error


class _ShowingGradient:
    """A gradient that was assigned to the copy itself comes first: see `Parameter::has_assigned_gradient`."""

    __slots__ = ()

    @property
    def grad(self: Any) -> Tensor | None:
        own, stored = Tensor.grad.__get__(self), stored_for(self)  # type: ignore[union-attr]
        return stored.grad if own is None and stored is not self else own

    @grad.setter
    def grad(self: Any, gradient: Tensor | None) -> None:
        own, stored = Tensor.grad.__get__(self), stored_for(self)  # type: ignore[union-attr]
        if own is None and stored is not self and stored.grad is not None:
            stored.grad = gradient
        else:
            Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]


class Classes(NamedTuple):
    """Those that a gathered copy goes through."""

    computing: type
    idle: type  # Gathered, between its unit's calls.
    released: type


@functools.cache
def classes_for(plain: type) -> Classes:
    def with_mixin(mixin: type) -> type:
        return type(plain.__name__, (mixin, plain), {"__slots__": (), "__module__": plain.__module__})

    return Classes(plain, with_mixin(_ShowingGradient), with_mixin(_Forwarding))


def note_copy(gathered: Tensor, stored: Tensor) -> None:
    _make_stand_ins_equal_keys()
    key, table = id(gathered), _stored_by_copy
    table[key] = stored, weakref.ref(gathered, lambda _: table.pop(key, None))


def mark(stand_in: Tensor, stored: Tensor) -> None:
    """From now on it acts as `stored`."""
    if stand_in is stored:
        return
    vars(stand_in)[_STORED] = stored
    if not isinstance(stand_in, _Forwarding):
        set_class(stand_in, classes_for(type(stand_in)).released)


def mark_shard(stored: Tensor, original: Tensor) -> None:
    """Call it before `stored` is hashed. The caller keeps `original` alive, so that no other tensor gets its hash."""
    _make_stand_ins_equal_keys()
    vars(stored).update({_SHARD: True, _HASH: (id(stored), hash(original))})


def retire(original: Tensor, stored: Tensor, name: str) -> None:
    """Makes a stand-in of a parameter that has been sharded, and that the user may still hold."""

    # A custom autograd function is given the tensor itself, whatever its class.
    def refuse(gradient: Tensor) -> NoReturn:
        raise RuntimeError(
            f"isoshard: {name} was sharded, but the tensor that it was before is still being trained through "
            "something outside that unit. If the weight is tied, wrap both of its modules in one unit."
        )

    if original.requires_grad:
        Tensor.register_hook(original, refuse)
    drop_values(original)
    mark(original, stored)


def _hash(tensor: Tensor) -> int:
    if (known := _stored_by_copy.get(id(tensor))) is not None:
        tensor = known[0]
    # Attributes travel to a tensor's copies and pickles, which are other keys.
    owner, inherited = tensor.__dict__.get(_HASH, (0, 0))
    return inherited if owner == id(tensor) else id(tensor)


class _SameParameter(Tensor):
    """What `==` gives for two stand-ins. A dictionary only asks if it is true, so any other use compares the values."""

    parameter: Any = None

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.elements, name)  # Such as a DTensor's `full_tensor`.

    @functools.cached_property
    def elements(self) -> Tensor:
        return Tensor.__eq__(self.parameter, self.parameter)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_tensors(lambda each: each.elements if isinstance(each, cls) else each, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def _equal(tensor: Tensor, other: Any) -> Any:
    is_stand_in = tensor is not other and isinstance(other, Tensor) and hash(tensor) == hash(other)
    if is_stand_in and stored_for(tensor) is stored_for(other):
        result = with_real_tensors(_SameParameter)()
        result.parameter = other if isinstance(resolved(tensor), DTensor) else tensor
        return result
    return Tensor.__eq__(tensor, other)


@functools.cache
def _make_stand_ins_equal_keys() -> None:
    """A dictionary or a set then finds a parameter by any of its stand-ins."""
    for kind in (nn.Parameter, DTensor):
        replace(kind, "__hash__", _hash)
        replace(kind, "__eq__", _equal)


def swap_in_stored_parameters(optimizer: torch.optim.Optimizer) -> None:
    is_compiling = torch.compiler.is_compiling()
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if not isinstance(parameter, _Forwarding) and (is_compiling or id(parameter) not in _stored_by_copy):
                continue
            stored, state = stored_for(parameter), optimizer.state.get(parameter, {})
            tensors = (value for value in state.values() if isinstance(value, Tensor) and value.ndim)
            if any(isinstance(t, DTensor) != isinstance(stored, DTensor) or t.shape != stored.shape for t in tensors):
                raise RuntimeError(
                    "isoshard: this optimizer has state for a parameter that has since been sharded. "
                    "Make the optimizer after wrapping the model."
                )
            group["params"][index] = stored
            if optimizer.state.pop(parameter, None):
                optimizer.state[stored] = state
