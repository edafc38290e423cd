"""Whether a script's hooks look at `.grad` between micro-batches, where a step that is dealt by branches has none."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

_LIBRARIES = ("torch", "transformers", "trl", "accelerate", "lightning", "pytorch_lightning", "isoshard")
# Scripts have these only for the sake of gradients.
_FOR_GRADIENTS = ("backward", "on_after_backward")
_HARMLESS = ("no_grad", "enable_grad", "set_grad_enabled", "requires_grad", "requires_grad_", "autograd")
_DEEPEST_HELPER = 4


def may_read_gradients(owners: Iterable[object], hooks: Iterable[str]) -> bool:
    """It goes by the names in their code and in their helpers'. A wrong yes costs only traffic."""
    found = [(owner, hook, function) for owner in owners for hook in hooks for function in _own_functions(owner, hook)]
    names = (name for owner, _, function in found for name in _names_in(function, [owner], set(), _DEEPEST_HELPER))
    return any(hook in _FOR_GRADIENTS for _, hook, _ in found) or any(map(_is_about_gradients, names))


def names_grad(owner: object, hook: str) -> bool:
    """Whether the hook or a helper has the attribute `grad` itself."""
    return any("grad" in _names_in(each, [owner], set(), _DEEPEST_HELPER) for each in _own_functions(owner, hook))


def _is_about_gradients(name: str) -> bool:
    return "grad" in name and name not in _HARMLESS and "accumulat" not in name


def _is_the_scripts(value: Any) -> bool:
    return inspect.isfunction(value) and str(value.__module__).split(".")[0] not in _LIBRARIES


def _own_functions(owner: object, name: str) -> list[Any]:
    """The script's own, with those that they override. No property runs."""
    holders = [owner, *(owner if isinstance(owner, type) else type(owner)).__mro__]
    found = (getattr(holder, "__dict__", {}).get(name) for holder in holders)
    functions = (each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in found)
    return [*filter(_is_the_scripts, (inspect.unwrap(each) for each in functions if inspect.isfunction(each)))]


def _names_of(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_of(each))]


def _names_in(function: Any, owners: list[object], seen: set[object], depth: int) -> Iterator[str]:
    if function in seen or not depth:
        return
    seen.add(function)
    yield from (names := _names_of(function.__code__))
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            cells.append(cell.cell_contents)
    tables = [function.__globals__, *(getattr(owner, "__dict__", {}) for owner in owners)]
    named = [*cells, *(table[name] for table in tables for name in names if name in table)]
    for value in filter(_is_the_scripts, named):
        yield from _names_in(inspect.unwrap(value), [], seen, depth - 1)
    for owner in [*owners, *(each for each in named if not inspect.isfunction(each))]:
        for method in (each for name in {*names, "__call__"} for each in _own_functions(owner, name)):
            yield from _names_in(method, [] if isinstance(owner, ModuleType) else [owner], seen, depth - 1)
