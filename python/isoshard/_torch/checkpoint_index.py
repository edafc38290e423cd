"""The classes in a distributed checkpoint's index, whichever release of torch wrote it."""

from typing import Any

from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.metadata import TensorProperties


class _WithoutStrides(TensorProperties):
    """Newer torch stores a sixth property, the strides, which older torch refuses. No reader here needs them."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5] if len(state) == 6 else state)
        self.__class__ = TensorProperties  # type: ignore[assignment]  # An index may be pickled again.


# By their bare names, since some have moved between modules.
INDEX_CLASSES: dict[str, type] = {
    **{name: getattr(metadata, name) for name in metadata.__all__},
    **dict.fromkeys(("MEM_FORMAT_ENCODING", "_MEM_FORMAT_ENCODING"), metadata._MEM_FORMAT_ENCODING),
    "TensorProperties": TensorProperties if hasattr(TensorProperties, "strides") else _WithoutStrides,
    "_StorageInfo": filesystem._StorageInfo,
}
