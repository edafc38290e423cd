"""Steps a copy of an optimizer on tensors of its own. Nothing that the run uses can be reached from it."""

import enum
import functools
import numbers
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch.internals import holds_optimizer_hooks, only_optimizer_hook, step_without_hooks

_CONSTANTS = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device, type)
_LEFT_OUT = ("step", "grad_scale", "found_inf")  # What a scheduler or a scaler puts on an optimizer.
_MOST_ELEMENTS = 1 << 16  # A larger tensor or collection is data, and no setting.
_DEEPEST = 8  # An optimizer may hold its trainer, and through that everything else.


class _Withheld:
    """Takes the place of what cannot be copied, such as the model."""

    def __init__(self, value: object) -> None:
        self._kind = type(value).__name__

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"its step uses a {self._kind} of the run's")

    __getattr__ = __call__ = __bool__ = __iter__ = __getitem__ = _refuse


class Trial:
    """`parameters` take the place of the group that has `shard`, in the optimizer and in those inside it."""

    def __init__(
        self,
        optimizer: Optimizer,
        shard: Tensor,
        parameters: list[nn.Parameter],
        is_exempt: Callable[[Optimizer], bool],
    ) -> None:
        self._shard, self._parameters, self._is_exempt = shard, parameters, is_exempt
        self._copies: dict[int, Any] = {}
        self._depth = 0
        self._optimizer = self._copy(optimizer)

    def step(self) -> None:
        with only_optimizer_hook(self._require_own):
            step_without_hooks(self._optimizer)

    def _require_own(self, optimizer: Optimizer, *_: object) -> None:
        """A step may reach a real optimizer through a global."""
        if not any(optimizer is own for own in self._copies.values()):
            _Withheld(optimizer)()

    def _copy(self, value: Any) -> Any:
        if isinstance(value, (*_CONSTANTS, types.ModuleType, types.BuiltinFunctionType)) and not _is_bound(value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = _Withheld(value)  # Until it is done, for a value that contains itself.
            if self._depth < _DEEPEST:
                self._depth += 1
                self._copies[id(value)] = self._copy_anew(value)
                self._depth -= 1
        return self._copies[id(value)]

    def _copy_anew(self, value: Any) -> Any:
        if isinstance(value, Optimizer):
            return self._copy_optimizer(value)
        if isinstance(value, list | tuple | set | dict) and len(value) > _MOST_ELEMENTS:
            return _Withheld(value)
        if type(value) is Tensor and value.numel() <= _MOST_ELEMENTS:
            return value.detach().clone()
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self._copy, value))
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(self._copy, value))
        if isinstance(value, dict):
            result: Any = defaultdict(value.default_factory) if isinstance(value, defaultdict) else OrderedDict()
            result.update((key, self._copy(item)) for key, item in value.items() if not isinstance(key, Tensor))
            return result
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self._copy(value.func), *self._copy(value.args), **self._copy(value.keywords))
        if isinstance(value, types.FunctionType):
            captured = [cell.cell_contents for cell in value.__closure__ or ()] + [*(value.__defaults__ or ())]
            return value if all(self._copy(each) is each for each in captured) else _Withheld(value)
        # A copy's destructor might close the original's files.
        if isinstance(value, Tensor | nn.Module) or not hasattr(value, "__dict__") or hasattr(value, "__del__"):
            return _Withheld(value)
        try:
            result = self._copies[id(value)] = object.__new__(type(value))
        except TypeError:  # It is partly native, as a process group is.
            return _Withheld(value)
        vars(result).update({name: self._copy(member) for name, member in vars(value).items()})
        return result

    def _copy_optimizer(self, optimizer: Optimizer) -> Optimizer:
        trial = self._copies[id(optimizer)] = object.__new__(type(optimizer))
        members = vars(optimizer)
        # A wrapper often shares these with the optimizer inside it.
        if (groups := members.get("param_groups")) is not None and id(groups) not in self._copies:
            tried = [group for group in groups if any(parameter is self._shard for parameter in group["params"])]
            self._copies[id(groups)] = [] if self._is_exempt(optimizer) else [*map(self._copy_group, tried)]
        if (state := members.get("state")) is not None and id(state) not in self._copies:
            self._copies[id(state)] = defaultdict(dict)
            if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state in its constructor.
                self._copies[id(state)] = torch.optim.Adagrad(self._parameters, fused=optimizer.defaults["fused"]).state
        for name, member in members.items():
            if holds_optimizer_hooks(name):
                vars(trial)[name] = OrderedDict()
            elif name not in _LEFT_OUT:
                vars(trial)[name] = self._copy(member)
        return trial

    def _copy_group(self, group: dict[str, Any]) -> dict[str, Any]:
        if id(group) not in self._copies:
            options = {key: self._copy(value) for key, value in group.items() if key not in ("params", "param_names")}
            if (rate := group.get("lr")) is not None:
                options["lr"] = torch.full_like(rate, 1e-2) if isinstance(rate, Tensor) else 1e-2
            self._copies[id(group)] = options | {"params": self._parameters}
        return self._copies[id(group)]  # type: ignore[no-any-return]


def _is_bound(value: object) -> bool:
    """As `history.append` is."""
    owner = getattr(value, "__self__", None) if isinstance(value, types.BuiltinFunctionType) else None
    return owner is not None and not isinstance(owner, types.ModuleType)
