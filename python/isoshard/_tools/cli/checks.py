"""One line of `isoshard doctor`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

# From best to worst.
Status = Literal["ok", "note", "untried", "unsupported", "wrong"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str = ""


def worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: get_args(Status).index(check.status))
