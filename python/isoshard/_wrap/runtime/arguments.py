"""Lends a forward cast copies of its arguments, and gives the caller what the forward did to them.

The caller's containers cannot hold the casts for a while instead: a checkpoint inside the unit keeps its arguments for
the backward.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.internals import version_of
from ..._torch.pytrees import cast_float, map_tensors

_MISSING = object()


class _Contents(NamedTuple):
    items: dict[Any, Any]  # A list's go by their index.
    attributes: dict[str, Any]

    @classmethod
    def of(cls, container: Any) -> "_Contents":
        pairs = container.items() if isinstance(container, dict) else ()
        items = enumerate(container) if isinstance(container, list) else pairs
        fields = dataclasses.fields(container) if dataclasses.is_dataclass(container) else ()
        slots = {field.name: getattr(container, field.name) for field in fields if hasattr(container, field.name)}
        return cls(dict(items), slots | getattr(container, "__dict__", {}))

    def is_same(self, other: "_Contents") -> bool:
        return all(
            list(mine) == list(theirs) and all(mine[key] is theirs[key] for key in mine)
            for mine, theirs in zip(self, other, strict=True)
        )

    def origins(self, source: "_Contents") -> dict[int, Any]:
        """These contents were converted from `source`. Returns what each converted member was, by its `id`."""
        parts = zip(self, source, strict=True)
        return {id(new): old[key] for part, old in parts for key, new in part.items() if old.get(key, new) is not new}

    def replacing(self, replacements: dict[int, Any]) -> "_Contents":
        return _Contents(*({key: replacements.get(id(value), value) for key, value in part.items()} for part in self))

    def put_in(self, container: Any) -> None:
        """It goes round a subclass's own methods, which have already seen these changes."""
        attributes = _Contents.of(container).attributes
        if isinstance(container, list):
            list.__setitem__(container, slice(None), self.items.values())
        elif isinstance(container, dict):
            base = OrderedDict if isinstance(container, OrderedDict) else dict
            base.clear(container)
            for key, value in self.items.items():
                base.__setitem__(container, key, value)
        for name in attributes.keys() - self.attributes.keys():
            object.__delattr__(container, name)
        for name, value in self.attributes.items():
            if attributes.get(name, _MISSING) is not value:
                object.__setattr__(container, name, value)


class _Loan(NamedTuple):
    original: Any
    copy: Any
    owned: _Contents  # What the original held when the forward began,
    lent: _Contents  # and what the copy did.


class Arguments:
    """The arguments of one call of a unit. `args` and `kwargs` are what its forward gets."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._given, self._convert = kwargs, convert
        self._casts: list[tuple[Tensor, Tensor, int]] = []
        self._loans: dict[int, _Loan] = {}  # By the original's `id`.
        self._containers: dict[int, tuple[Any, _Contents]] = {}  # All the caller's, with what they came with.
        self.args, self.kwargs = (
            (args, kwargs) if convert is None else map_tensors(self._cast, (args, kwargs), self._lend)
        )

    def give_back(self, output: Any, output_dtype: torch.dtype | None, label: str) -> Any:
        """Call it after the forward. Returns what the caller gets."""
        if written := [(tensor, cast) for tensor, cast, version in self._casts if version_of(cast) != version]:
            _write_back(written)
        if self._loans:
            output = self._end_loans(output, label)
        if output_dtype is None:
            return output
        return map_tensors(functools.partial(cast_float, output_dtype), output, self._update)

    def _end_loans(self, output: Any, label: str) -> Any:
        """Returns the output with the caller's containers in the place of their copies."""
        for original, copy, owned, lent in self._loans.values():
            if (now := _Contents.of(copy)).is_same(lent):
                continue
            if not _Contents.of(original).is_same(owned):
                raise RuntimeError(
                    f"isoshard: '{label}' was given a copy of a {type(original).__name__} whose tensors had to be cast "
                    "or moved, and during its forward both the copy and the original changed. Change it only through "
                    "the argument, or keep it in an object that is not a list, a dict or a dataclass."
                )
            now.replacing(lent.origins(owned)).put_in(original)
        originals = {id(loan.copy): loan.original for loan in self._loans.values()}
        return map_tensors(
            lambda tensor: tensor, output, lambda container, result: originals.get(id(container), result)
        )

    def _update(self, container: Any, result: Any) -> Any:
        """A container of the caller's stays itself when the output is cast, and keeps what it came with."""
        if result is container or id(container) not in self._containers:
            return result
        kept = {id(value) for part in self._containers[id(container)][1] for value in part.values()}
        contents = _Contents.of(result)
        contents.replacing(
            {key: old for key, old in contents.origins(_Contents.of(container)).items() if id(old) in kept}
        ).put_in(container)
        return container

    def _cast(self, tensor: Tensor) -> Tensor:
        assert self._convert is not None
        if torch.is_inference_mode_enabled():  # A tensor that is made there counts no writes.
            with torch.inference_mode(False), torch.no_grad():
                cast = self._convert(tensor)
        else:
            cast = self._convert(tensor)
        if cast is not tensor:
            self._casts.append((tensor, cast, version_of(cast)))
        return cast

    def _lend(self, container: Any, result: Any) -> Any:
        if container is self._given:
            return result
        owned = _Contents.of(container)
        self._containers[id(container)] = container, owned
        if result is container:
            return result
        return self._loans.setdefault(id(container), _Loan(container, result, owned, _Contents.of(result))).copy


def _write_back(written: list[tuple[Tensor, Tensor]]) -> None:
    """Elements that did not change keep their precision. Gradients go through the write for all of them."""
    # Autograd refuses a write to such a leaf, so no caller counts on one.
    pairs = [(t, cast) for t, cast in written if not (t.is_leaf and t.requires_grad and torch.is_grad_enabled())]
    pairs = [(tensor, cast.to(tensor.device)) for tensor, cast in pairs if tensor.shape == cast.shape]
    # One tensor may have been passed twice, so all are compared before any is written.
    changes = [cast != tensor.to(cast.dtype) for tensor, cast in pairs]
    for (tensor, cast), is_changed in zip(pairs, changes, strict=True):
        values = torch.where(is_changed, cast.detach(), tensor.detach())
        tensor.copy_(cast).detach().copy_(values)
