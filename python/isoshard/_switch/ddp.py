"""`DistributedDataParallel` under the switch."""

from typing import NoReturn

from torch import nn

from .._torch import patching


def replace() -> None:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("isoshard: in reproducible mode, use isoshard.replicate in the place of DDP.")

    patching.replace(nn.parallel.DistributedDataParallel, "__init__", refuse)
