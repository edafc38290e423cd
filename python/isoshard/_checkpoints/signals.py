"""Puts off a scheduler's signal until the job has saved, and guards a save that a script makes in its own handler.

A signal's handler runs between any two lines of the main thread, where the weights need not be of one step.
"""

import inspect
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from .._torch.internals import frames
from .._wrap.runtime import clearing
from .._wrap.runtime.advice import running_optimizer
from .storage.locks import timeout_seconds

_FIX = "Set a flag in the handler, and save after the step. Agree on the flag first, as by an all_reduce."

_under_way = threading.local()


@contextmanager
def doing(what: str) -> Iterator[None]:
    if interrupted := getattr(_under_way, "what", None):
        raise RuntimeError(f"isoshard: {what} has interrupted {interrupted}, as a signal's handler can. {_FIX}")
    _under_way.what = what
    try:
        yield
    finally:
        _under_way.what = None


def steps_if_in_handler() -> int | None:
    """It raises if the handler has interrupted an optimizer."""
    if not _is_in_handler():
        return None
    if (optimizer := running_optimizer()) is not None:
        raise RuntimeError(f"a signal's handler has interrupted the step of {type(optimizer).__name__}. {_FIX}")
    return clearing.steps_taken


def require_same_step(by_rank: list[int | None]) -> None:
    if len(set(by_rank) - {None}) > 1:
        raise RuntimeError(
            f"isoshard: the signal reached some ranks before the optimizer's step, and some after. {_FIX}"
        )


def _is_in_handler() -> bool:
    """Python passes a handler the signal's number and the frame that it interrupted, which is also its caller."""
    for frame in frames():
        names, rest, _, values = inspect.getargvalues(frame)
        more = values.get(rest or "")
        arguments = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
        if frame.f_back is not None and any(argument is frame.f_back for argument in arguments):
            return True
    return False


class Preemption:
    """The signals act as they did before once it is collected, and in a forked child."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.received: int | None = None
        self._process = os.getpid()
        self._deadline: threading.Timer | None = None
        for number in numbers:
            if threading.current_thread() is not threading.main_thread():
                warnings.warn(
                    "isoshard: only the main thread can handle signals, so a preemption will not save. Make "
                    "Checkpoints there, or pass signals=().",
                    stacklevel=3,
                )
                break
            signal.signal(number, _Handler(self, signal.getsignal(number)))

    def note(self, number: int) -> bool:
        """Returns whether the signal is put off. A repeat changes nothing: a scheduler and a launcher each send one."""
        if os.getpid() != self._process:
            return False
        if self.received is None:
            self.received = number
            self._deadline = threading.Timer(timeout_seconds(), _give_up, [number])
            self._deadline.daemon = True
            self._deadline.start()
        return True

    def answer(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()


def _give_up(number: int) -> None:
    print(
        f"isoshard: Checkpoints.save was not called within {timeout_seconds():g} s of {signal.Signals(number).name}, "
        "so the job ends with no save. Call it after every step, and set the interval with `every`.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(128 + number)


class _Handler:
    def __init__(self, preemption: Preemption, previous: Any) -> None:
        self._preemption = weakref.ref(preemption)
        while isinstance(previous, _Handler) and previous._preemption() is None:
            previous = previous._previous
        self._previous: Any = previous

    def __call__(self, number: int, frame: FrameType | None, is_put_off: bool = False) -> None:
        preemption, previous = self._preemption(), self._previous
        is_put_off |= preemption is not None and preemption.note(number)
        if isinstance(previous, _Handler):
            previous(number, frame, is_put_off)
        elif callable(previous):
            if not (is_put_off and previous is signal.default_int_handler):
                previous(number, frame)
        elif not is_put_off and previous != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
