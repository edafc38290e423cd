"""Reads a distributed checkpoint's index, even one that a newer torch wrote."""

import io
import pickle
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, TensorProperties


class _WithoutStrides(TensorProperties):
    """Newer torch stores a sixth property, the strides, which older torch refuses. No reader here needs them."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5] if len(state) == 6 else state)
        self.__class__ = TensorProperties  # type: ignore[assignment]  # An index may be pickled again.


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _WithoutStrides if found is TensorProperties and not hasattr(found, "strides") else found


def unpickle_index(content: bytes) -> Metadata:
    index: Metadata = _Unpickler(io.BytesIO(content)).load()
    return index
