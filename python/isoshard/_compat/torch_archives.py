"""The private parts of `torch.load` that let checkpoints be read with an unpickler of our own."""

import pickle
from types import SimpleNamespace
from typing import IO, Any

from torch import _weights_only_unpickler, serialization


def torch_globals() -> dict[str, Any]:
    """What `torch.load` lets any pickle name: tensors, dtypes, and the functions that rebuild them."""
    return _weights_only_unpickler._get_allowed_globals()


def registered_globals() -> dict[str, Any]:
    """What `torch.serialization.add_safe_globals` has been given."""
    return _weights_only_unpickler._get_user_allowed_globals()


def unpickle_archive(stream: IO[bytes], device: str | None, unpickler: type) -> Any:
    """Reads what `torch.save` wrote, with that unpickler and no other.

    `torch.load` would hand a TorchScript archive to the compiler, which runs its code.
    """
    if not serialization._is_zipfile(stream):
        raise pickle.UnpicklingError("it is not an archive that torch.save wrote")
    with serialization._open_zipfile_reader(stream) as archive:
        # Newer torch then checks sparse tensors. Older torch passes the keyword on to the unpickler.
        return serialization._load(archive, device, SimpleNamespace(Unpickler=unpickler), weights_only=True)
