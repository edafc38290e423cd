"""Before each update, the ranks compare what they have seen of the step. All of them stop, or none does."""

import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

from .findings import Finding, Findings
from .generators import Draws
from .intake import DEAL_IT
from .run import Run
from .unmarked import DRAWS_BETWEEN_STEPS

_PURPOSE = "the checks before an optimizer's step, in reproducible mode"
_SEED_ALIKE = "Give all ranks the same seed: isoshard gives each micro-batch its own random numbers."

# What is wrong if the ranks differ in each fact.
_IF_UNLIKE = {
    "rates": Finding(
        "the ranks have different learning rates",
        "Give a scheduler that follows a loss the same value on every rank.",
    ),
    "buffers": Finding(
        "the ranks begin a step with different buffers",
        "Between steps, change them alike on all ranks, and call model.eval() before a validation.",
        allow="buffers",
    ),
    "norms": Finding("the ranks train different batch norms", "Run the same models on every rank, in the same mode."),
    "order": Finding(
        "the ranks' DistributedSamplers have different seeds, epochs or numbers of samples",
        "Give every rank the whole dataset, the same seed, and the same set_epoch.",
        allow="loader",
    ),
    "seed": Finding(
        "the ranks began a pass over a loader just after they were given different seeds",
        _SEED_ALIKE,
        allow="rank-seeds",
    ),
}
_SEEDED_APART = Finding(
    "the ranks draw different random numbers outside a micro-batch", _SEED_ALIKE, allow="rank-seeds"
)


@dataclass
class Report:
    """One rank's. The fields that depend on its own micro-batches are kept small, since every rank gets them."""

    micro_batches: int  # Fillers are left out.
    last_k: int  # Among those that have changed a batch norm.
    facts: dict[str, Any]
    draws: Draws
    # The rest tell how a loop of the script's own got its data.
    checks_set_up: bool  # It indexes its data, which may have been drawn then.
    # No batch seeded the draws before its first micro-batch, and no later one shows whether those are for each.
    begins_unseeded: bool
    inputs: list[int]  # A fingerprint for each of the first micro-batches, unless a loader made it.


def meet(run: Run, findings: Findings, own: Report) -> tuple[int, int]:
    """Collective. Adds to the findings. Returns the step's number of micro-batches, and one more than the last k."""
    messages = run.share(json.dumps([[astuple(each) for each in findings.standing], vars(own)]), _PURPOSE)
    parsed = {message: json.loads(message) for message in dict.fromkeys(messages)}
    reports = [Report(**parsed[message][1]) for message in messages]
    findings.add(*(Finding(*each) for found, _ in parsed.values() for each in found))
    if len(reports) > 1:
        findings.add(*_compare(reports[0], reports[1:]))
    return sum(report.micro_batches for report in reports), 1 + max(report.last_k for report in reports)


def _compare(first: Report, others: list[Report]) -> Iterator[Finding]:
    def differ(name: str) -> bool:
        return any(other.facts.get(name) != first.facts.get(name) for other in others)

    def have_drawn_apart(when: str) -> bool:
        """What rank 0 alone draws, one rank would draw too."""
        return any(other.draws.get(when, {}).items() - first.draws.get(when, {}).items() for other in others)

    yield from (finding for name, finding in _IF_UNLIKE.items() if differ(name))
    if (
        have_drawn_apart("before")
        or have_drawn_apart("recent")
        or (have_drawn_apart("set-up") and (first.checks_set_up or differ("samples")))
    ):
        yield _SEEDED_APART
    elif any(other.begins_unseeded and "before" in other.draws for other in others):
        yield DRAWS_BETWEEN_STEPS
    is_constant = len(first.inputs) > 1 and len(set(first.inputs)) == 1
    if first.inputs and not is_constant and all(other.inputs[:1] == first.inputs[:1] for other in others):
        cause = "all ranks give the model the same inputs, so they may be training on the same samples"
        yield Finding(cause, DEAL_IT, allow="same-data")
