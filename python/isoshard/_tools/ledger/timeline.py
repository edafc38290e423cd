"""Two ledgers as one HTML page: each stage of each step, and whether the runs agree there."""

from html import escape

from ..parity.page import page_of
from .diverging import STAGES, Divergence, Pairing, stages_unlike

_WIDTH, _LEFT, _ROW = 960, 72, 28
_MOST_COLUMNS = 220


def timeline_of(pairing: Pairing, divergence: Divergence) -> str:
    steps = pairing.steps
    count = min(len(steps), _MOST_COLUMNS)
    columns: list[tuple[list[int], set[str]]] = [([], set()) for _ in range(count)]
    for place, (a, b) in enumerate(pairing):
        members, unlike = columns[place * count // len(steps)]
        members.append(a.step)
        unlike.update(stages_unlike(a, b))

    width, bottom = (_WIDTH - _LEFT) / count, len(STAGES) * _ROW
    marks = [f'<text x="0" y="{(row + 0.6) * _ROW:.0f}">{stage}</text>' for row, stage in enumerate(STAGES)]
    for place, (members, unlike) in enumerate(columns):
        span = f"step {members[0]}" if len(members) == 1 else f"steps {members[0]} to {members[-1]}"
        for row, stage in enumerate(STAGES):
            colour, height, verdict = ("bad", _ROW - 4, "differs") if stage in unlike else ("ok", 8, "is the same")
            corner = f'x="{_LEFT + place * width:.1f}" y="{row * _ROW + (_ROW - height) // 2}"'
            marks.append(
                f'<rect {corner} width="{0.9 * width:.1f}" height="{height}" style="fill: var(--{colour})">'
                f"<title>In {span}, {stage} {verdict}</title></rect>"
            )
    marks.append(f'<text x="{_LEFT}" y="{bottom + 18}">Step {steps[0]}</text>')
    marks.append(f'<text x="{_WIDTH}" y="{bottom + 18}" text-anchor="end">Step {steps[-1]}</text>')

    summary, *rest = map(escape, divergence.paragraphs())
    details = "".join(f"<p>{paragraph}</p>" for paragraph in rest)
    return page_of(
        f'<h1>{summary}</h1><div class="summary{"" if divergence.ok else " bad"}">{details}</div>'
        '<h2>Timeline</h2><p class="note">A tall red bar is a difference, and a thin blue one is agreement.</p>'
        f'<svg viewBox="0 0 {_WIDTH} {bottom + 24}" role="img">{"".join(marks)}</svg>'
    )
