"""The result of a comparison, as data, JSON and a table."""

import json
import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from _isoshard_command.printable import printable

from ... import _C

_JSON_VERSION = 1
_WIDTH = 118


@dataclass(frozen=True)
class Verdict:
    """One parameter's figures and cause. A figure that does not apply is NaN. See include/isoshard/comparison.h."""

    name: str
    layer: str
    position: int
    shape: list[int]
    is_finding: bool
    cause: str
    confidence: str
    explanation: str
    fix: str
    relative_error: float
    roundings: float
    expected_range: list[float]
    largest_difference: float
    largest_at: list[int]
    values_there: list[float]
    factor: float
    errors_against_reference: list[float]
    rows: list[tuple[int, int, float]]
    cosine: float = math.nan
    length_ratio: float = math.nan

    @property
    def is_undecided(self) -> bool:
        """Noise cannot be told from a fault here. `fix` names the run that would tell."""
        return (self.cause, self.confidence) == ("rounding", "unknown")


@dataclass(frozen=True)
class Report:
    runs: list[str]  # The baseline, the other run, and a reference if there is one.
    compute_dtype: str
    summary: list[str]
    assumptions: list[str]
    parameters: list[Verdict]  # The worst first.

    @classmethod
    def of(cls, diagnosis: _C.Diagnosis, runs: list[str], notes: Sequence[str] = ()) -> "Report":
        dtype = str(diagnosis.compute_dtype).removeprefix("torch.")
        verdicts = [Verdict(**fields) for fields in diagnosis.verdicts]
        return cls(runs, dtype, diagnosis.summary, [*diagnosis.assumptions, *notes], verdicts)

    @property
    def findings(self) -> list[Verdict]:
        return [verdict for verdict in self.parameters if verdict.is_finding]

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def title(self) -> str:
        reference = f", judged by {self.runs[2]}" if len(self.runs) > 2 else ""
        return f"{self.runs[1]} against {self.runs[0]}{reference}"

    @property
    def legend(self) -> str:
        against = " A's and B's errors are against the reference." if len(self.runs) > 2 else ""
        return (
            f"Error is |B - A| / |A| over the whole tensor. Roundings is that in units of one rounding in "
            f"{self.compute_dtype}. Expected is the range of errors that rounding explains.{against} The last "
            "column has the largest difference of one element, and its index."
        )

    def as_json(self) -> dict[str, Any]:
        without_nan = json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)
        return {"version": _JSON_VERSION, "ok": self.ok, **without_nan}

    def cells(self) -> list[list[str]]:
        """The table, under its headings."""
        against = ["A's error", "B's error"] if len(self.runs) > 2 else []
        table = [["Parameter", "Verdict", "Error", "Roundings", "Expected", *against, "Largest difference"]]
        for verdict in self.parameters:
            low, high = verdict.expected_range
            place = f" at {verdict.largest_at}" if verdict.largest_at else ""
            table.append(
                [
                    printable(verdict.name),
                    verdict.cause.replace("_", " ") + ", or a fault" * verdict.is_undecided,
                    _figure(verdict.relative_error, ".1e"),
                    _figure(verdict.roundings, ".3g"),
                    "-" if math.isnan(high) else f"{low:.0e} to {high:.1e}",
                    *(_figure(error, ".1e") for error in verdict.errors_against_reference if against),
                    _figure(verdict.largest_difference, ".3g") + place,
                ]
            )
        return table

    def text(self, rows: int | None = 20) -> str:
        """The summary comes last, where a terminal leaves it in view."""
        table = self.cells()
        shown = table[: None if rows is None else rows + 1]
        widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
        lines = [printable(f"{self.title}, in {self.compute_dtype}"), ""]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
        if len(shown) < len(table):
            lines.append(f"... and {len(table) - len(shown)} more, none of them worse.")
        for paragraph in [self.legend, *self.assumptions, *self.summary]:
            lines += ["", textwrap.fill(printable(paragraph), _WIDTH, break_long_words=False, break_on_hyphens=False)]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text()


def _figure(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style) if value else "0"
