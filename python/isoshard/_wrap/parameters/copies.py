"""Makes a gathered copy and its stored parameter one thing to a script: in attributes, hooks and `.grad`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _C
from ..._torch import spmd_types
from ..._torch.internals import give_hooks, multi_grad_nodes, post_accumulate_hooks, set_class, take_hooks
from ..._torch.patching import around, importers_of, wrapping
from . import stand_ins


class Copy:
    def __init__(self, tensor: Tensor, stored: Tensor, *, has_own_attributes: bool) -> None:
        """A wrapper subclass has attributes of its own, and so does a tensor that `spmd_types` will annotate."""
        self.tensor = tensor
        self._classes = stand_ins.classes_for(type(tensor))
        self._own = {*vars(tensor), *spmd_types.ATTRIBUTES} if has_own_attributes else None
        self._lent: dict[str, object] = {}
        self._hooks: dict[int, Callable[..., None]] | None = None
        # What `.data` and `detach` have given out, by `id`, and whether they have since it was last shown.
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.was_read = False
        self.stand_for(stored)
        _make_exports_last()

    def stand_for(self, stored: Tensor) -> None:
        self._stored = stored
        stand_ins.note_copy(self.tensor, stored)
        if self._own is None:
            self.tensor.__dict__ = vars(stored)

    def succeed(self, earlier: "Copy", name: str) -> None:
        """Takes over the hooks that forwards have registered."""
        set_class(earlier.tensor, earlier._classes.computing)
        has_node_hooks = _C.has_accumulator_hooks(earlier.tensor) or multi_grad_nodes(earlier.tensor)
        if not has_node_hooks:
            give_hooks(self.tensor, take_hooks(earlier.tensor))
        if earlier._own is None:
            earlier.release()
        if has_node_hooks:
            raise RuntimeError(
                f"isoshard: a forward hooked the autograd node of '{name}', and that node is gone, since a parameter "
                "of its unit has changed in shape, dtype or device. Register the hook outside the forward."
            )

    def show(self) -> None:
        set_class(self.tensor, self._classes.computing)
        self.was_read = False
        if self._own is not None:
            attributes = stand_ins.users_attributes(self._stored)
            self._lent = {key: value for key, value in attributes.items() if key not in self._own}
            vars(self.tensor).update(self._lent)

    def rest(self) -> None:
        if type(self.tensor) is self._classes.computing:
            self._leave_for(self._classes.idle)

    def release(self) -> None:
        if type(self.tensor) is not self._classes.released:
            self._leave_for(self._classes.released)

    def set_requires_grad(self, requires_grad: bool) -> None:
        """A released copy's is left to the engine."""
        if type(self.tensor) is not self._classes.released:
            self.tensor.requires_grad_(requires_grad)

    def post_accumulate_hooks(self) -> dict[int, Callable[..., None]] | None:
        return self._hooks if type(self.tensor) is self._classes.released else post_accumulate_hooks(self.tensor)

    def _leave_for(self, tensor_class: type) -> None:
        self._hooks = post_accumulate_hooks(self.tensor)
        if self._own is not None:
            for key, value in vars(self.tensor).items():
                if key not in self._own and not key.startswith("_") and self._lent.get(key, self) is not value:
                    vars(self._stored)[key] = self._lent[key] = value
        set_class(self.tensor, tensor_class)


@functools.cache
def _make_exports_last() -> None:
    """DLPack holds a tensor's storage, and a copy's storage gives its memory back when it is released."""

    def export(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        alias = None if not isinstance(tensor, Tensor) or tensor.requires_grad else _C.lasting_alias(tensor)
        return original(tensor if alias is None else alias, *args, **kwargs)

    around(Tensor, "__dlpack__")(export)
    for module, name in list(importers_of(torch.utils.dlpack.to_dlpack)):
        if "._" not in module.__name__:  # Torch's private modules keep the built-in.
            setattr(module, name, wrapping(getattr(module, name), export))
