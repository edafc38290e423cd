"""A signal's handler runs between any two lines of the main thread, where the weights need not be of one step."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._torch.internals import frames
from .._wrap.runtime.advice import running_optimizer
from .._wrap.runtime.clearing import steps_taken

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
    return steps_taken()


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
