"""The global random number generators: torch's, NumPy's and Python's."""

import ctypes
import functools
import hashlib
import operator
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .. import _C

LIBRARIES = ("torch", "NumPy", "Python")
# The switch replaces these functions, to hear the script's seeds.
_SEED_OTHERS = (np.random.seed, random.seed)
_scopes = 0


def derive(purpose: str, *numbers: int) -> int:
    """A seed for draws, unrelated to that of any other arguments."""
    return _C.derive_seed(purpose, [operator.index(number) % (1 << 64) for number in numbers])


def mix(*parts: object) -> int:
    """The seed of the data's order. A saved position means a place in that order, so this never changes."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def _accelerator() -> ModuleType | None:
    return _module_if_available(torch.accelerator.current_accelerator())


@functools.cache
def _module_if_available(accelerator: torch.device | None) -> ModuleType | None:
    return torch.get_device_module(accelerator) if accelerator and torch.accelerator.is_available() else None


def seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if accelerator := _accelerator():
        accelerator.manual_seed(seed)


def seed_all(seed: int, on_host_only: bool = False) -> None:
    torch.default_generator.manual_seed(seed) if on_host_only else seed_torch(seed)
    _NumPyState.seed(seed % (1 << 32))
    _SEED_OTHERS[1](seed)


class _NumPyState:
    """`get_state` and `set_state` take 50 µs each, so they are called only if NumPy has drawn since its last seed."""

    _BYTES = 4 * 625  # The Mersenne Twister's words, and its place in them.
    _last_seeded = (b"", 0)

    def __init__(self) -> None:
        self.words = self._read()
        words, seed = self._last_seeded
        self._state: Any = seed if self.words == words else np.random.get_state(legacy=False)

    def restore(self) -> None:
        self.seed(self._state) if isinstance(self._state, int) else np.random.set_state(self._state)

    @classmethod
    def seed(cls, seed: int) -> None:
        _SEED_OTHERS[0](seed)
        cls._last_seeded = cls._read(), seed

    @classmethod
    def _read(cls) -> bytes:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is not np.random.MT19937:
            return repr(generator.state).encode()
        return ctypes.string_at(generator.ctypes.state_address, cls._BYTES)


class TorchStates:
    """Torch's generators as they were when this was made."""

    def __init__(self, on_host_only: bool = False) -> None:
        self._host = torch.get_rng_state()
        accelerator = None if on_host_only else _accelerator()
        # Asking would start the device: before the script has chosen one, or in a loader's forked worker.
        self._device = accelerator.get_rng_state() if accelerator and accelerator.is_initialized() else None

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._device is not None and (accelerator := _accelerator()) and accelerator.is_initialized():
            accelerator.set_rng_state(self._device)

    @functools.cached_property
    def digests(self) -> dict[str, int]:
        """By library. Each is the same in any process whose generators are in the same state."""
        on_device = 0 if self._device is None else zlib.crc32(self._device.numpy().data)
        return {"torch": zlib.crc32(self._host.numpy().data, on_device)}

    def has_moved(self) -> bool:
        """Whether anything has been drawn since."""
        return not self.is_like(type(self)())

    def is_like(self, other: Any) -> bool:
        if self._device is None or other._device is None:
            return self._device is other._device and self._host.equal(other._host)
        return self._device.equal(other._device) and self._host.equal(other._host)


class States(TorchStates):
    """All the generators."""

    def __init__(self, on_host_only: bool = False) -> None:
        super().__init__(on_host_only)
        self._python = random.getstate()
        self._numpy = _NumPyState()

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        self._numpy.restore()

    def is_like(self, other: Any) -> bool:
        return (
            self._numpy.words == other._numpy.words and self._python[1] == other._python[1] and super().is_like(other)
        )

    @functools.cached_property
    def digests(self) -> dict[str, int]:
        return super().digests | {"NumPy": zlib.crc32(self._numpy.words), "Python": hash(self._python[1])}


@contextmanager
def temporary_rng_scope() -> Iterator[None]:
    """Marks code after which the generators are put back."""
    global _scopes
    _scopes += 1
    try:
        yield
    finally:
        _scopes -= 1


@contextmanager
def restoring(states: TorchStates) -> Iterator[None]:
    try:
        with temporary_rng_scope():
            yield
    finally:
        states.restore()


def will_be_restored() -> bool:
    """Whether this runs under `temporary_rng_scope`, where a seed has no lasting effect."""
    return _scopes > 0


@contextmanager
def seeded(seed: int, on_host_only: bool = False) -> Iterator[None]:
    with restoring(States(on_host_only)):
        seed_all(seed, on_host_only)
        yield
