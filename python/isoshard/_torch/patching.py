"""Changes other libraries' functions in this process."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts the decorated function in the place of `owner.name`. It gets the original as its first argument.

    Arguments that callers may pass by keyword must keep their names.
    """

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, call)

    return install


def importers_of(function: object) -> Iterator[tuple[ModuleType, str]]:
    """Each module that has the function under some name, and that name."""
    for module in list(sys.modules.values()):
        # `vars` would make a lazy module load.
        members = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        yield from ((module, name) for name, member in list(members.items()) if member is function)


def replace_everywhere(function: object, replacement: object) -> None:
    """Also where `from ... import` has already taken it."""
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

            @around(spec.loader, "exec_module")
            def _(exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
                exec_module(module)
                self._adapt(module)

        return spec
