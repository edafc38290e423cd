"""Builds a transformers model on the meta device, from a configuration that anyone may have written.

It runs only transformers' own code, and gives up soon on a count that no real model has.
"""

import contextlib
import itertools
import os
import re
import resource
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from . import transformers_weights

# Parts are modules and parameters. 10,000 take about a second to make.
MOST_PARTS, _PARTS_IN_A_LAYER = 30_000, 30
_LAYERS = r"(layers?|depths?|blocks|stages)$"
_MOST_BY_NAME = {_LAYERS: 4096, r"(experts?|labels|classes|heads?)$": 1 << 20}
_MOST_MEMORY = (1 << 30) + (os.cpu_count() or 1) * (48 << 20)  # A library that it imports may have buffers by core.
# Seconds of computing that neither make a part nor import a module. A model that has weights on disk gets longer.
_LONGEST_STALL, _LONGEST_STALL_IF_STORED = 3, 60

# These name code to import or to download, or tell a library to trust it.
_NAMES_CODE = re.compile(r"auto_map|trust_remote_code|megatron_(config|core)|_?(attn|experts)_implementation\w*")


class _TooLarge(BaseException):
    """No `except Exception` in a model's code can swallow it."""


def without_code(options: Any) -> Any:
    """`options` are a model's or an adapter's configuration."""
    if isinstance(options, dict):
        return {name: without_code(value) for name, value in options.items() if not _NAMES_CODE.fullmatch(name)}
    return [without_code(value) for value in options] if isinstance(options, list) else options


@contextlib.contextmanager
def building() -> Iterator[None]:
    """On the meta device, and in silence."""
    with torch.device("meta"), warnings.catch_warnings(), transformers_weights.refusing_remote_code():
        warnings.simplefilter("ignore")
        yield


def class_named(name: object) -> Any:
    """`None` unless it is one of transformers' models."""
    import transformers

    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def class_for(options: dict[str, Any]) -> Any:
    """`None` if the configuration names no class that transformers has."""
    names = options.get("architectures")
    return next(filter(None, map(class_named, names if isinstance(names, list) else ())), None)


def build(
    kind: Any,
    options: dict[str, Any],
    dtype: torch.dtype | None = None,
    tensors: int = 0,
    *,
    limits_memory: bool = True,
) -> Any:
    """Raises `ValueError` if it cannot. A model of which that many `tensors` are stored may have parts to match.

    The limit on memory holds for all threads, so leave it off in a process that may be training.
    """
    try:
        require_modest(options)
        plain = without_code({name: value for name, value in options.items() if name != "quantization_config"})
        memory = _within_memory() if limits_memory else contextlib.nullcontext()
        layers = max((int(count) for name, count in _numbers_in(options) if re.search(_LAYERS, name)), default=0)
        parts = MOST_PARTS + _PARTS_IN_A_LAYER * max(layers, 0) + 8 * tensors
        with memory, _within_bounds(parts, _LONGEST_STALL_IF_STORED if tensors else _LONGEST_STALL), building():
            return transformers_weights.from_config(kind, plain, dtype or torch.float32)
    except MemoryError:
        raise ValueError(f"a count in it is so large that it takes over {_MOST_MEMORY >> 20} MiB") from None
    except (Exception, _TooLarge) as error:  # Each model checks its configuration in its own way.
        raise ValueError(" ".join((str(error) or repr(error)).split())[:300].rstrip(".")) from error


def require_modest(options: dict[str, Any]) -> None:
    """The usual names of counts get their answer at once. `_within_bounds` is for all others."""
    for name, value in _numbers_in(options):
        for pattern, most in _MOST_BY_NAME.items():
            if value > most and re.search(pattern, name):
                raise ValueError(f"{name} is {value}, and the limit is {most}")


def _numbers_in(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else zip(itertools.repeat(name), value):
            yield from _numbers_in(inner, str(key))
    elif isinstance(value, int | float):
        yield name, value


@contextlib.contextmanager
def _within_bounds(most_parts: int, longest_stall: float) -> Iterator[None]:
    parts, progress, stalled_since = 0, 0, time.thread_time()

    def count(*_: object) -> None:
        nonlocal parts
        if (parts := parts + 1) > most_parts:
            raise _TooLarge(f"it has more than {most_parts:,} modules and parameters, which is the limit")

    def require_progress(*_: object) -> None:
        nonlocal progress, stalled_since
        if progress != parts + len(sys.modules):
            progress, stalled_since = parts + len(sys.modules), time.thread_time()
        elif time.thread_time() - stalled_since > longest_stall + parts / 10_000:  # It may be visiting them all.
            raise _TooLarge(f"a count in it is so large that one module takes over {longest_stall} s to make")

    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_module_registration_hook(count))
        stack.enter_context(register_module_parameter_registration_hook(count))
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, require_progress))
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.25, 0.25)
        yield


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    limits = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    most = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + _MOST_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (most if soft == resource.RLIM_INFINITY else min(soft, most), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
