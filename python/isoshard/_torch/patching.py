"""Changes other libraries' functions in this process. patches.py lists them all."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import patch

from .patches import TESTED

# The targets that have been patched, and those among them that were to be checked and have been called.
installed: set[str] = set()
called: set[str] = set()


def _target(owner: Any, name: str) -> str:
    return f"{owner.__name__.rpartition('.')[2]}.{name}"


def replace(owner: Any, name: str, replacement: object) -> None:
    """`owner` is a class or a module."""
    installed.add(_target(owner, name))
    setattr(owner, name, replacement)


def wrapping(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """`replacement` gets the original as its first argument. Those that callers pass by keyword keep their names."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return call


def around(owner: Any, name: str, *, is_checked: bool = False) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with the decorated function, as in `wrapping`. `is_checked` is for `require_called`."""

    def install(replacement: Callable[..., Any]) -> None:
        noting = _noting_calls(_target(owner, name), replacement)
        replace(owner, name, wrapping(getattr(owner, name), noting if is_checked else replacement))

    return install


def on_instance(owner: object, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[object]:
    """As `around` for a while, and for one object, whose class may override the method. It is checked by its name."""
    return patch.object(owner, name, wrapping(getattr(owner, name), _noting_calls(name, replacement)))


def _noting_calls(target: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        called.add(target)
        return function(*args, **kwargs)

    return call


def require_called(library: str, *targets: str) -> None:
    """A newer release may keep a function that is patched, and no longer call it."""
    if target := next((target for target in targets if target not in called), None):
        raise RuntimeError(
            f"isoshard: this run has not called {target}, which reproducible mode adapts, so its bits would depend "
            f"on the ranks. isoshard is tested with {library} {TESTED[library]}. Install that, or upgrade isoshard."
        )


def importers_of(function: object) -> Iterator[tuple[ModuleType, str]]:
    """Each module that has the function under some name, and that name."""
    for module in list(sys.modules.values()):
        # `vars` would make a lazy module load.
        members = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        yield from ((module, name) for name, member in list(members.items()) if member is function)


def replace_everywhere(function: Callable[..., Any], replacement: object) -> None:
    """Also where `from ... import` has already taken it."""
    installed.add(function.__name__)
    for module, name in importers_of(function):
        setattr(module, name, replacement)


def when_imported(name: str, adapt: Callable[[Any], None]) -> None:
    """Calls `adapt` with the module: now if it has been imported, and otherwise once it is."""
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watch(name, adapt))


class _Watch(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, adapt: Callable[[Any], None]) -> None:
        self._name, self._adapt = name, adapt
        self._is_looking = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:

            def execute(exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
                exec_module(module)
                self._adapt(module)

            spec.loader.exec_module = wrapping(spec.loader.exec_module, execute)  # type: ignore[method-assign]

        return spec
