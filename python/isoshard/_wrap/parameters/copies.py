"""Makes a gathered copy and its stored parameter one thing to a script: in attributes, hooks and `.grad`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _C
from ..._torch import spmd_types
from ..._torch.internals import give_hooks, multi_grad_nodes, set_class, take_hooks
from ..._torch.patching import around, importers_of, wrapping
from . import stand_ins


class Copy:
    def __init__(self, tensor: Tensor, stored: Tensor, *, has_own_attributes: bool) -> None:
        """A wrapper subclass has attributes of its own, and so does a tensor that `spmd_types` will annotate."""
        self.tensor = tensor
        self.classes = stand_ins.classes_for(type(tensor))
        self.has_own_attributes = has_own_attributes
        self._own = {*vars(tensor), *spmd_types.ATTRIBUTES} if has_own_attributes else set()
        self._lent: dict[str, object] = {}
        # What `.data` and `detach` have given out, by `id`, and whether they have since it was last shown.
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.was_read = False
        self.stand_for(stored)
        if has_own_attributes:
            self.lend_attributes()
        _make_exports_last()

    def stand_for(self, stored: Tensor) -> None:
        self._stored = stored
        stand_ins.note_copy(self.tensor, stored)
        if not self.has_own_attributes:
            self.tensor.__dict__ = vars(stored)

    def succeed(self, earlier: "Copy", name: str) -> None:
        """Takes over the hooks that forwards have registered."""
        set_class(earlier.tensor, earlier.classes.computing)
        has_node_hooks = _C.has_accumulator_hooks(earlier.tensor) or multi_grad_nodes(earlier.tensor)
        if not has_node_hooks:
            give_hooks(self.tensor, take_hooks(earlier.tensor))
        if not earlier.has_own_attributes:
            set_class(earlier.tensor, earlier.classes.released)
        if has_node_hooks:
            raise RuntimeError(
                f"isoshard: a forward hooked the autograd node of '{name}', and that node is gone, since a parameter "
                "of its unit has changed in shape, dtype or device. Register the hook outside the forward."
            )

    def set_requires_grad(self, requires_grad: bool) -> None:
        """A released copy's is left to the engine."""
        if type(self.tensor) is not self.classes.released:
            self.tensor.requires_grad_(requires_grad)

    # With attributes of its own, it has the script's only while it computes.

    def lend_attributes(self) -> None:
        attributes = stand_ins.users_attributes(self._stored)
        self._lent = {key: value for key, value in attributes.items() if key not in self._own}
        vars(self.tensor).update(self._lent)

    def return_attributes(self) -> None:
        for key, value in vars(self.tensor).items():
            if key not in self._own and not key.startswith("_") and self._lent.get(key, self) is not value:
                vars(self._stored)[key] = self._lent[key] = value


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
