"""Leaves out the gradients of a micro-batch that a rank runs only to keep the others company."""

from collections.abc import Iterable

from .unit import Unit


def set_filler(units: Iterable[Unit], is_filler: bool) -> None:
    """A rank's experts also serve other ranks' tokens, so their gradients stay, and the filler's part is made zero."""
    for unit in units:
        root = unit.model.root
        for group in unit.groups:
            if group.engine is root.engine:
                group.configure(runs_filler=is_filler)
            else:
                root.zeroes_gradients = is_filler
