"""Reports as one HTML page, with no script and nothing to fetch."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterable
from html import escape
from pathlib import Path

from _isoshard_command.printable import printable

from ..._checkpoints.storage.locations import local_path
from .report import Report, Verdict

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 960, 300, 64, 44, 12
_MOST_TABLES = 4
_DECADES = 9  # Errors further below the largest lie on the axis.
_OPENING = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_STYLE = """
:root { color-scheme: light dark; --ok: #2a78b8; --bad: #d43d2a; --line: #8884 }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 980px; margin: 2em auto; padding: 0 1em }
h1, p, td { overflow-wrap: anywhere } h1 { font-size: 1.4em; margin-bottom: 0 } h2 { font-size: 1.1em; margin: 2em 0 0 }
.summary { border-left: 4px solid var(--ok); padding: .1em 1em; margin: 1em 0; background: #8881 }
.summary.bad { border-color: var(--bad) } .note { opacity: .75; font-size: .9em; margin: .3em 0 }
svg { width: 100%; font-size: 13px } text { fill: currentColor } line { stroke: var(--line) }
rect { fill: #4a96 } circle { fill: var(--ok) } circle.bad { fill: var(--bad) }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: .85em }
th, td { text-align: left; padding: .25em .6em; border-bottom: 1px solid var(--line) }
td + td { white-space: nowrap } td:first-child { min-width: 14em } tr.bad { color: var(--bad); font-weight: 600 }
"""


def html_of(reports: Iterable[Report]) -> str:
    return page_of("".join(map(_section, reports)))


def page_of(body: str) -> str:
    return f"{_OPENING}<title>isoshard</title><style>{_STYLE}</style>{body}</html>\n"


def require_room_for_page(file: Path) -> None:
    """An earlier page may be replaced, and no other file."""
    file = local_path(file)
    if not file.parent.is_dir() or file.is_dir():
        raise RuntimeError(f"isoshard: cannot write the page to {file}. Give a new file in a folder that exists.")
    mark, start = f"{_OPENING}<title>isoshard".encode(), None
    if file.is_file():
        with file.open("rb") as stream:
            start = stream.read(len(mark))
    if os.path.lexists(file) and start not in (b"", mark):
        raise RuntimeError(f"isoshard: {file} exists, and is not a page of isoshard's. Give a new file.")


def write_page(file: Path, page: str) -> None:
    """If it fails, as on a full disk, an earlier page stays as it was. A link stays a link."""
    require_room_for_page(file := local_path(file))
    target = file.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".isoshard-", dir=target.parent) as folder:
            (draft := Path(folder, "draft")).write_text(page, encoding="utf-8")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise RuntimeError(f"isoshard: cannot write {file}: {error.strerror}. Give a place that has room.") from error


def _text(text: str) -> str:
    return escape(printable(text))


def _section(report: Report) -> str:
    count = f"{len(report.findings)} of {len(report.parameters)}"
    headings, *rows = report.cells()
    tables = [verdict for verdict in report.parameters if verdict.rows][:_MOST_TABLES]
    return "".join(
        [
            f"<h1>{'The difference is normal' if report.ok else f'{count} tensors differ by more than rounding'}</h1>",
            f'<p class="note">{_text(report.title)}, in {report.compute_dtype}</p>',
            f'<div class="summary{"" if report.ok else " bad"}">',
            *(f"<p>{_text(paragraph)}</p>" for paragraph in report.summary),
            "</div>",
            *(f'<p class="note">{_text(assumption)}</p>' for assumption in report.assumptions),
            _by_layer(report),
            *map(_by_row, tables),
            f'<h2>Every tensor, the worst first</h2><div class="scroll"><table>{_row("th", headings, False)}',
            *(_row("td", row, verdict.is_finding) for row, verdict in zip(rows, report.parameters, strict=True)),
            f'</table></div><p class="note">{_text(report.legend)}</p>',
        ]
    )


def _row(tag: str, cells: list[str], is_bad: bool) -> str:
    return f"<tr{' class=bad' * is_bad}>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"


class _Plot:
    """Relative errors on a log axis, against a share of the width."""

    def __init__(self, errors: list[float], caption: str) -> None:
        powers = [math.log10(error) for error in errors if 0 < error < math.inf] or [-1]
        self._top = math.floor(max(powers)) + 1
        self._bottom = max(math.floor(min(powers)), self._top - _DECADES)
        self._parts = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">{caption}</text>']
        for power in range(self._bottom, self._top + 1):
            y = self._y(10.0**power)
            self._parts.append(
                f'<line x1="{_LEFT}" x2="{_WIDTH - _MARGIN}" y1="{y}" y2="{y}"/>'
                f'<text x="{_LEFT - 10}" y="{y + 4}" text-anchor="end">1e{power}</text>'
            )

    def _x(self, share: float) -> float:
        return round(_LEFT + share * (_WIDTH - _LEFT - _MARGIN), 1)

    def _y(self, error: float) -> float:
        power = self._bottom if error == 0 else math.log10(error) if error < math.inf else self._top
        share = min(1, max(0, (power - self._bottom) / (self._top - self._bottom)))
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _MARGIN), 1)

    def band(self, left: float, right: float, low: float, high: float) -> None:
        x, y = self._x(left), self._y(high)
        self._parts.append(f'<rect x="{x}" y="{y}" width="{self._x(right) - x:.1f}" height="{self._y(low) - y:.1f}"/>')

    def point(self, share: float, error: float, label: str, is_bad: bool) -> None:
        self._parts.append(
            f'<circle cx="{self._x(share)}" cy="{self._y(error)}" r="{4 + is_bad}"{" class=bad" * is_bad}>'
            f"<title>{_text(label)}: {error:.2e}</title></circle>"
        )

    def tick(self, share: float, label: str, anchor: str = "middle") -> None:
        y = _HEIGHT - _BOTTOM + 20
        self._parts.append(f'<text x="{self._x(share)}" y="{y}" text-anchor="{anchor}">{_text(label)}</text>')

    def __str__(self) -> str:
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(self._parts)}</svg>'


def _by_layer(report: Report) -> str:
    verdicts = sorted(report.parameters, key=lambda verdict: verdict.position)
    # The range of a gradient that is nothing but noise would flatten the rest.
    errors = [min(error, 10) for verdict in verdicts for error in (verdict.relative_error, *verdict.expected_range)]
    plot = _Plot(errors, "Parameters, in order")
    for index, verdict in enumerate(verdicts):
        if not math.isnan(verdict.expected_range[1]):
            plot.band(index / len(verdicts), (index + 1) / len(verdicts), *verdict.expected_range)
    for index, verdict in enumerate(verdicts):
        plot.point((index + 0.5) / len(verdicts), verdict.relative_error, verdict.name, verdict.is_finding)
    plot.tick(0, verdicts[0].name[-48:], "start")
    plot.tick(1, verdicts[-1].name[-48:], "end")
    return (
        '<h2>Relative error by layer</h2><p class="note">The band is the expected range, and larger, red points are '
        f"findings. Point at one for its name.</p>{plot}"
    )


def _by_row(verdict: Verdict) -> str:
    plot = _Plot([error for _, _, error in verdict.rows], "Rows, from the largest gradient to the smallest")
    decades = max(1, math.log10(verdict.rows[-1][0]))
    for power in range(int(decades) + 1):
        plot.tick(0.02 + 0.96 * power / decades, f"{10**power:,}")
    for place, row, error in verdict.rows:
        is_bad = verdict.is_finding and error > verdict.expected_range[1]
        plot.point(0.02 + 0.96 * math.log10(place) / decades, error, f"row {row}", is_bad)
    return (
        f'<h2>Relative error by row of {_text(verdict.name)}</h2><p class="note">Frequent tokens are on the left. '
        f"Rounding is level or rises to the right; a low-precision sum rises to the left.</p>{plot}"
    )
