"""Finds the first difference between two ledgers, and says what it means."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from _isoshard_command.printable import printable

from ..._checkpoints.storage.locations import local_path
from .. import hardware
from .file import Reader, Record
from .set_up import HARMLESS

STAGES = ("weights", "inputs", "term", "sum", "update")


@dataclass
class Divergence:
    """With no difference, only `summary`, `set_up` and `steps_compared` are set."""

    summary: str
    step: int | None = None
    micro_batch: int | None = None
    stage: str | None = None
    parameter: str | None = None
    cause: str | None = None
    explanation: str = ""
    parameters: list[str] = field(default_factory=list)  # All that differ at that stage.
    set_up: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)  # What differs in it.
    steps_compared: int = 0

    @property
    def ok(self) -> bool:
        return self.step is None

    def paragraphs(self) -> list[str]:
        facts = [
            f"{name}: {a or 'none'} in A, {b or 'none'} in B{' (this should change no bit)' * (name in HARMLESS)}"
            for name, (a, b) in self.set_up.items()
        ]
        set_up = ["The set-ups differ.", *facts] if facts else ["The recorded set-ups are the same."]
        return [printable(text) for text in (self.summary, self.explanation, *set_up) if text]

    def text(self) -> str:
        return "\n".join(textwrap.fill(text, 120, subsequent_indent="  ") for text in self.paragraphs())

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


class Pairing:
    """Two ledgers' common steps, by the first one's numbers."""

    def __init__(self, first: Path, second: Path) -> None:
        self._readers = a, b = Reader(local_path(first)), Reader(local_path(second))
        for reader in self._readers:
            if not reader.steps:
                raise RuntimeError(f"{reader.path} has no step yet. Let the run finish an optimizer step.")
        self._shift = _shift_of(b, a) or -_shift_of(a, b)
        self.steps = [step for step in a.steps if step - self._shift in b]
        if not self.steps:
            raise RuntimeError(
                f"{first} has steps {a.steps[0]} to {a.steps[-1]} and {second} has {b.steps[0]} to {b.steps[-1]}, so "
                "they have none in common. Record both runs over the same steps."
            )

    def __iter__(self) -> Iterator[tuple[Record, Record]]:
        return ((self._readers[0][step], self._readers[1][step - self._shift]) for step in self.steps)

    def first_difference(self) -> Divergence:
        last = None
        for count, (a, b) in enumerate(self):
            if (found := difference_in(a, b, follows_agreement=last == a.step - 1)) is not None:
                found.steps_compared = count + 1
                return found
            last = a.step
        more = [f" {n} has {len(r.steps) - len(self.steps)} more." for n, r in zip("AB", self._readers, strict=True)]
        summary = f"The runs agree, bit for bit, in all {len(self.steps)} common steps, from {self.steps[0]} to {last}."
        summary += "".join(text for text, r in zip(more, self._readers, strict=True) if len(r.steps) > len(self.steps))
        return Divergence(summary, set_up=_set_up_differences(a, b), steps_compared=len(self.steps))


def _shift_of(resumed: Reader, whole: Reader) -> int:
    """Outside reproducible mode, a run that resumes into a new ledger counts from 0."""
    start = resumed[resumed.steps[0]]
    weights = start.by_name("weights")
    if start.header.is_reproducible or (start.step in whole and whole[start.step].by_name("weights") == weights):
        return 0
    step = next(whole.steps_starting_from(weights), None)
    return 0 if step is None else step - start.step


def _set_up_differences(a: Record, b: Record) -> dict[str, tuple[str | None, str | None]]:
    first, second = a.header.set_up, b.header.set_up
    return {name: (first.get(name), second.get(name)) for name in first | second if first.get(name) != second.get(name)}


def _parameters_unlike(a: Record, b: Record, array: str) -> list[str]:
    first, second = a.by_name(array), b.by_name(array)
    return [name for name in first | second if first.get(name) != second.get(name)]


def _micro_batches_unlike(a: Record, b: Record, array: str) -> list[int]:
    first, second = a.arrays[array].tolist(), b.arrays[array].tolist()
    return [k for k in range(max(len(first), len(second))) if first[k : k + 1] != second[k : k + 1]]


def stages_unlike(a: Record, b: Record) -> list[str]:
    found = [_parameters_unlike(a, b, "weights"), *(_micro_batches_unlike(a, b, each) for each in ("inputs", "terms"))]
    found += [_parameters_unlike(a, b, each) for each in ("sum", "update")]
    return [stage for stage, unlike in zip(STAGES, found, strict=True) if unlike]


def difference_in(a: Record, b: Record, follows_agreement: bool) -> Divergence | None:
    """`follows_agreement` says that the step before was compared, and was the same."""

    def found(stage: str, k: int | None, names: list[str], meaning: tuple[str, str]) -> Divergence:
        # A backward goes from the last layer to the first, and so does a fault in it.
        name = None if not names else names[-1] if stage == "term" else names[0]
        where = f"step {a.step}" + ("" if k is None else f", micro-batch {k}")
        which = "" if name is None else f", in '{name}'" + (f" and {len(names) - 1} more" if names[1:] else "")
        summary = f"The runs first differ in {where}, at the stage '{stage}'{which}."
        cause, explanation = meaning
        if cause in ("starting_weights", "operator", "summation"):
            explanation = " ".join([explanation, *hardware.causes_in(a.header.set_up, b.header.set_up)])
        return Divergence(summary, a.step, k, stage, name, cause, explanation, names, _set_up_differences(a, b))

    if names := _parameters_unlike(a, b, "weights"):
        return found("weights", None, names, _of_weights(a, b, follows_agreement))
    inputs, terms = (_micro_batches_unlike(a, b, array) for array in ("inputs", "terms"))
    # Another number of micro-batches changes every term, if the loss is divided by it.
    if inputs and (not terms or inputs[0] <= terms[0] or len(a.ranks) != len(b.ranks)):
        return found("inputs", inputs[0], [], _of_inputs(a, b))
    if (names := _parameters_unlike(a, b, "terms_by_parameter")) or terms:
        return found("term", next(iter(terms), None), names, _of_terms(a, b, terms, inputs))
    if names := _parameters_unlike(a, b, "sum"):
        return found("sum", None, names, _of_sum())
    if names := _parameters_unlike(a, b, "update"):
        return found("update", None, names, _of_update(a, b))
    return None


def _of_weights(a: Record, b: Record, follows_agreement: bool) -> tuple[str, str]:
    if alone := sorted(a.by_name("weights").keys() ^ b.by_name("weights").keys()):
        return "model", f"Only one run has '{alone[0]}'. Build the same model in both, and wrap the same parts of it."
    if follows_agreement:
        return "changed_weights", (
            "The last update was the same, so something else has changed the weights since: the script, a load from a "
            "checkpoint, or faulty memory."
        )
    if a.step:
        return "starting_weights", (
            "The ledgers do not both have the step before, so the runs parted earlier or loaded different checkpoints."
        )
    return "starting_weights", "The runs have other starting weights. Use one seed or one checkpoint for both."


def _of_inputs(a: Record, b: Record) -> tuple[str, str]:
    first, second = a.arrays["inputs"].tolist(), b.arrays["inputs"].tolist()
    if len(first) != len(second):
        return "data", (
            f"The step has {len(first)} micro-batches in A and {len(second)} in B. Give both runs the same total over "
            "all ranks."
        )
    if sorted(first) == sorted(second):
        return "data", "The step has the same micro-batches in another order. Give micro-batch k to rank k mod W."
    return "data", (
        "The model was given other data. Check the dataset, its shuffle, the collator, and the place at which a "
        "resumed run went on."
    )


def _of_terms(a: Record, b: Record, terms: list[int], inputs: list[int]) -> tuple[str, str]:
    start = "The weights and the model's inputs are the same, and the gradient is not. "
    unseen = "labels or loss weights that the model is not given"
    if inputs:
        return "data", f"{start}The data of micro-batch {inputs[0]} differs, which can change the others' loss weights."
    alone = {
        name: ranks.pop() for name, run in (("A", a), ("B", b)) if len(ranks := {run.ranks[k] for k in terms}) == 1
    }
    if alone and len(terms) < len(a.ranks):
        where = " and ".join(f"on rank {rank} in {name}" for name, rank in alone.items())
        return "one_rank", (
            f"{start}Only {len(terms)} of {len(a.ranks)} micro-batches differ, which ran {where}. So one rank may be "
            "faulty: replay the step to see which run is right. A rare race in an operator looks the same, and so "
            f"do {unseen}."
        )
    return "operator", (
        f"{start}{len(terms)} of {len(a.ranks)} micro-batches differ. An operator is not deterministic, or differs "
        f"with the set-up. Or the runs differ in their random numbers, or in {unseen}. isoshard.reproducible() rules "
        "out most of that."
    )


def _of_sum() -> tuple[str, str]:
    return "summation", (
        "Every term is the same, so the runs add them in another order, or round the sum otherwise. Use the same "
        "reduction tree, and reproducible mode or SUM mode without no_sync. If both do, something has changed .grad "
        "after the backward."
    )


def _of_update(a: Record, b: Record) -> tuple[str, str]:
    if a.rates != b.rates:
        return "optimizer", f"The gradients are the same, and the learning rates are {a.rates} in A and {b.rates} in B."
    return "optimizer", (
        "The gradients are the same, so the difference is in clipping, or in the optimizer's options, state or kernel. "
        "After a resume, check that its state was loaded."
    )
