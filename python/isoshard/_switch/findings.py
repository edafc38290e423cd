"""Reasons why a run's bits would depend on the number of ranks, and the error that lists them."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from _isoshard_command.allowances import ALLOWANCES


@dataclass(frozen=True)
class Finding:
    """A reason why a run's bits depend on the rank count or, if it is only a note or has an `allow`, may."""

    cause: str
    fix: str
    is_error: bool = True
    allow: str | None = None  # The name that lifts it.

    @property
    def severity(self) -> str:
        return "error" if self.is_error else "note"

    @property
    def text(self) -> str:
        lifting = f" Or, if `isoshard check` finds that it changes nothing, pass --allow {self.allow}."
        return f"{self.cause}. {self.fix}{lifting if self.allow else ''}"

    def __str__(self) -> str:
        return f"{self.severity}: {self.text}"


class Findings:
    """What a run has shown so far."""

    def __init__(self, allow: Iterable[str]) -> None:
        self._allowed = [allow] if isinstance(allow, str) else list(allow)
        if unknown := [name for name in self._allowed if name not in ALLOWANCES]:
            raise ValueError(f"isoshard: there is no {unknown[0]!r} to allow. The names are {', '.join(ALLOWANCES)}.")
        self.standing: dict[Finding, None] = {}
        self.lifted: dict[Finding, None] = {}
        self._has_warned = False

    def allows(self, name: str | None) -> bool:
        return name in self._allowed

    def add(self, *findings: Finding) -> None:
        for finding in findings:
            (self.lifted if self.allows(finding.allow) else self.standing)[finding] = None

    def require_allowed(self, finding: Finding) -> None:
        """For what would change even one rank's run."""
        self.add(finding)
        stop_for([finding] * (not self.allows(finding.allow)))

    def require_none(self, ranks: int) -> None:
        """One rank is the reference, so it is only told what would stop more."""
        if ranks > 1:
            stop_for(self.standing)
        elif not self._has_warned and (errors := _listed(self.standing)):
            self._has_warned = True
            warnings.warn(f"isoshard: on several ranks, this run would stop:{errors}", stacklevel=1)


def stop_for(findings: Iterable[Finding]) -> None:
    if errors := _listed(findings):
        raise RuntimeError(f"isoshard: in reproducible mode, this run's bits would depend on the ranks:{errors}")


def _listed(findings: Iterable[Finding]) -> str:
    errors = [finding.text for finding in dict.fromkeys(findings) if finding.is_error]
    return f" {errors[0]}" if len(errors) == 1 else "".join(f"\n- {error}" for error in errors)
