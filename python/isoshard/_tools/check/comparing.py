"""Runs a script on each rank count, and says that the runs agree, or where they part and what to change."""

import sys
import tempfile
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from _isoshard_command.printable import printable

from ..ledger.diverging import Divergence, Pairing
from .launching import Run, counted, launch

_WRITES = "The saves of isoshard and of the trainers are skipped. The script's own writes still happen."
_BY_K = "Make each micro-batch from the step and k, in a loop over isoshard.micro_batches"
_EXPLANATIONS = {
    "starting_weights": (
        "The runs start from other weights. Seed from a constant, and build the model in a fixed order. If the script "
        "resumes from a file that the first run wrote, have it save only after the last step that is checked."
    ),
    "data": (
        "The model was given other data, as when each rank draws or slices its own, or the batch size follows the "
        f"rank count. {_BY_K}, or read the whole dataset through a DataLoader with a DistributedSampler."
    ),
    "generation": (
        "The script samples from the model and then trains on other data, so each rank seems to generate with its own "
        f"random numbers. {_BY_K}, and generate in its body."
    ),
    "gather": (
        "The model's inputs are the same and its gradient is not, and the script has a collective inside a "
        "micro-batch. A gather or a sum there mixes the micro-batches that happen to run together. Compute each loss "
        "from its own micro-batch alone."
    ),
    "loss": (
        "The model's inputs are the same and its gradient is not. Look for a loss that is scaled by the rank count or "
        f"by a rank's own count of micro-batches, and for labels or noise that each rank draws. {_BY_K}."
    ),
    "learning_rate": (
        "The learning rate or its schedule follows the rank count. Compute both from the step's total batch and from "
        "optimizer steps, not from the world size or a loader's length."
    ),
    "gradients": "The script clips or clears the gradients between two backwards. Do that only once in a step.",
    "buffers": "Something writes to that buffer from a rank's own data. Give it only values that all ranks share.",
    "steps": "Count the run's length in optimizer steps, which do not follow the rank count.",
}


@dataclass
class Outcome:
    ok: bool
    ranks: list[int]  # All counts if the runs agree. Otherwise the two that differ, or the one that was refused.
    summary: str
    explanation: str = ""
    cause: str | None = None
    step: int | None = None
    micro_batch: int | None = None
    stage: str | None = None
    parameter: str | None = None
    steps_compared: int = 0
    # What `isoshard run` needs, if the runs agree.
    micro_batches: int | None = None
    allow: list[str] = field(default_factory=list)
    lifted: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        lifted = [f"- {finding}" for finding in self.lifted.values()]
        heading = "The switch stops at these unless they are allowed:" * bool(lifted)
        lines = [self.summary, *self.explanation.split("\n"), heading, *lifted]
        lines = [textwrap.fill(printable(line), 120, subsequent_indent="  ") for line in lines if line]
        options = [f"--micro-batches {self.micro_batches}"] * bool(self.micro_batches)
        options += [f"--allow {name}" for name in self.allow]
        lead = "They changed nothing in these steps. " * bool(self.allow)
        lines += [f"{lead}Train with: isoshard run --reproducible {' '.join(options)}"] * bool(options)
        return "\n".join([*lines, _WRITES])


def check(command: list[str], counts: Sequence[int], steps: int) -> Outcome:
    """`command` follows `isoshard`, and runs the script under the switch. Each run is compared with the first."""
    runs: list[Run] = []
    lifted: dict[str, str] = {}
    print(f"isoshard: {_WRITES}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="isoshard-check-") as folder:

        def run_on(ranks: int, options: list[str]) -> Run:
            print(f"isoshard: running {counted(steps, 'step')} on {counted(ranks, 'rank')}.", file=sys.stderr)
            return launch([command[0], *options, *command[1:]], ranks, steps, Path(tempfile.mkdtemp(dir=folder), "run"))

        # Under a trainer, every run gets the micro-batches of the largest.
        largest = run_on(max(counts), [])
        size = largest.steps[0]["trainers_size"] if largest.steps else None
        for index, ranks in enumerate([largest.ranks] if largest.refusal else counts):
            is_done = ranks == largest.ranks and all(each is not largest for each in runs)
            runs.append(run := largest if is_done else run_on(ranks, [f"--micro-batches={size}"] * bool(size)))
            on_ranks = f"on {counted(ranks, 'rank')}"
            lifted |= run.lifted if ranks > 1 else {}  # One rank is never stopped for those.
            if ranks != largest.ranks and "accumulation" not in largest.lifted:  # Then that override is our own.
                lifted.pop("accumulation", None)
            if run.refusal is not None:
                return Outcome(False, [ranks], f"The run {on_ranks} was refused:", run.refusal, "refused")
            if index and (outcome := _difference(runs[0], run)):
                return replace(outcome, lifted=lifted)
    taken = len(runs[0].steps)
    summary = f"The runs on {_listed(counts)} ranks agree, bit for bit, in {counted(taken, 'step')}."
    summary += " The script has no more, and what it does after them is not compared." * (taken < steps)
    return Outcome(
        True,
        list(counts),
        summary,
        steps_compared=taken,
        allow=sorted(lifted),
        lifted=lifted,
        micro_batches=size or None,
    )


def _listed(counts: Sequence[int]) -> str:
    return f"{', '.join(map(str, counts[:-1]))} and {counts[-1]}"


def _difference(a: Run, b: Run) -> Outcome | None:
    ranks, found = [a.ranks, b.ranks], Pairing(a.ledger, b.ledger).first_difference()

    def parting(count: int, cause: str, detail: str = "", **place: object) -> Outcome:
        step = a.steps[0]["step"] + count
        summary = f"The runs on {_listed(ranks)} ranks first differ in step {step}{detail}."
        explanation = _EXPLANATIONS.get(cause, found.explanation)
        return replace(Outcome(False, ranks, summary, explanation, cause, step, steps_compared=count + 1), **place)  # type: ignore[arg-type]

    for count, (first, second) in enumerate(zip(a.steps, b.steps, strict=False)):
        if found.step is not None and found.step <= first["step"]:
            if first["micro_batches"] != second["micro_batches"]:
                raise RuntimeError(
                    f"step {first['step']} has {first['micro_batches']} and {second['micro_batches']} micro-batches on "
                    f"{_listed(ranks)} ranks, so these are different runs. Choose one total M for a step. Give "
                    "isoshard.micro_batches M itself, undivided. In a loop without it, set the accumulation to M over "
                    "the rank count, which it can read from WORLD_SIZE."
                )
            has_generated = first["has_generated"] or second["has_generated"]
            cause = _cause_of(found, first["rates"] != second["rates"], has_generated, a.lifted | b.lifted)
            detail = "" if found.micro_batch is None else f", micro-batch {found.micro_batch}"
            detail += f", at the stage '{found.stage}'" + (f", in '{found.parameter}'" if found.parameter else "")
            detail += f", with learning rates of {first['rates']} and {second['rates']}" * (cause == "learning_rate")
            place = {name: getattr(found, name) for name in ("micro_batch", "stage", "parameter")}
            return parting(count, cause, detail, **place)
        ours, theirs = first["buffers"], second["buffers"]
        if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
            return parting(count, "buffers", f", in the buffer '{name}'", stage="buffers", parameter=name)
    if not found.ok:  # The ledger has seen a step that the switch has not counted.
        return Outcome(False, ranks, found.summary, found.explanation, found.cause, found.step)
    if len(a.steps) != len(b.steps):
        return parting(min(len(a.steps), len(b.steps)), "steps", ", which only one of them takes")
    ours, theirs = a.steps[-1]["later_rates"], b.steps[-1]["later_rates"]
    if ahead := next((ahead for ahead in ours if ours[ahead] != theirs.get(ahead, ours[ahead])), None):
        summary = (
            f"The runs on {_listed(ranks)} ranks agree so far, and their schedules part within {ahead} more steps."
        )
        return replace(parting(len(a.steps) - 1, "learning_rate"), summary=summary, step=None)
    return None


def _cause_of(found: Divergence, has_other_rates: bool, has_generated: bool, lifted: dict[str, str]) -> str:
    if found.cause == "data":
        return "generation" if has_generated else "data"
    if found.stage == "term":
        return "gather" if "collectives" in lifted else "loss"
    if "gradients" in lifted:
        return "gradients"
    return "learning_rate" if found.stage == "update" and has_other_rates else str(found.cause)
