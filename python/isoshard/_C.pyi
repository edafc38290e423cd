"""The C++ extension. Its documentation is in include/isoshard/."""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

def owned_rows(rows: int, rank: int, ranks: int, /) -> tuple[int, int]: ...
def require_match(pattern: str, names: Sequence[str], /) -> None: ...

class Engine:
    def __init__(
        self,
        data: ProcessGroup | None,
        control: ProcessGroup | None,
        device: torch.device,
        timeout: timedelta | None,
        /,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def ranks(self) -> int: ...
    @property
    def transport(self) -> str: ...
    def share(self, purpose: str, message: str, /) -> list[str]: ...
    def broadcast(self, purpose: str, tensors: Sequence[Tensor], /) -> None: ...

class Precision:
    def __init__(
        self,
        param_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype | None,
        overrides: Sequence[tuple[str, torch.dtype | None]],
        /,
    ) -> None: ...

class StoredParameter:
    def __init__(
        self,
        names: Sequence[str],
        shape: Sequence[int],
        strides: Sequence[int],
        values: Tensor,
        requires_grad: bool,
        compute_dtype: torch.dtype | None,
        is_written: bool,
    ) -> None: ...

class Behaviour:
    reshard_after_forward: bool
    reshard_after_backward: bool
    sync_gradients: bool
    divide_factor: float | None
    widen_lookups: bool

class UnitStats:
    gathers: int
    exchanges: int
    gathered_bytes: int

class Unit:
    def __init__(self, engine: Engine, name: str, store: object, replicated: bool, precision: Precision, /) -> None: ...
    @staticmethod
    def link(model: Sequence[tuple[str, Unit]], /) -> None: ...
    def before_forward(self) -> None: ...
    def after_forward(self, outputs: Sequence[Tensor], more_follows: bool, /) -> list[Tensor]: ...
    def abandon_forward(self) -> None: ...
    def gather(self) -> None: ...
    def release(self) -> None: ...
    def widen_lookup(self, rows: Tensor, /) -> bool: ...
    def lookup_sink(self, table: Tensor, /) -> Tensor | None: ...
    def behaviour(self) -> Behaviour: ...
    def set_behaviour(self, behaviour: Behaviour, /) -> None: ...
    def stats(self) -> UnitStats: ...
