"""Guesses where the micro-batches of a loop that marks nothing begin, and notes what could make that matter."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._torch.internals import frames
from .._torch.pytrees import tensors_in
from .._training import seeds
from .._wrap.runtime.unit import Unit
from .findings import Finding
from .intake import Intake

MARK_THEM = (
    "Draw them in the dataset, the collator or the forward, or loop over isoshard.micro_batches, as "
    "docs/guides/own-loop.md shows."
)
_MARK_IT = "Loop over isoshard.micro_batches, which says where each micro-batch ends."

SECOND_FORWARD = Finding(
    "the model runs again after a backward, from other lines or with no new batch, which may or may not begin a "
    "micro-batch",
    _MARK_IT,
    allow="second-forward",
)
STRAY_FORWARD = Finding(
    "a step begins with a forward that has no backward, and so shifts the first micro-batch's draws or statistics",
    "Run a forward that is not for training under torch.no_grad(), or between model.eval() and model.train().",
    allow="second-forward",
)
SAVED_AFTER_A_FORWARD = Finding(
    "the checkpoint was saved after a forward that had no backward, which may have shifted the next step's draws",
    STRAY_FORWARD.fix,
    allow="second-forward",
)
DRAWS_AHEAD = Finding(
    "the script draws random numbers for a batch that it reads ahead",
    "Turn its prefetcher off, or draw them in the dataset or the collator.",
    allow="draws",
)
DRAWS_BETWEEN_STEPS = Finding(
    "the script draws random numbers between steps, which may be for the step or for one micro-batch",
    f"{MARK_THEM} Draw those for a whole step from a torch.Generator of your own.",
    allow="step-draws",
)
DRAWS_AFTER_SKIPPING = Finding(
    "after a resume, the script skips batches and then draws random numbers, which were seeded for a skipped batch",
    "Draw those for a whole step from a torch.Generator of your own, or resume at the end of an epoch.",
    allow="draws",
)


def drawing(when: str) -> Finding:
    return Finding(f"the script draws random numbers {when}", MARK_THEM, allow="draws")


def place_in_script() -> list[tuple[str, int]]:
    """A loop begins each micro-batch from the same lines. Torch's own frames change when a module is compiled."""
    own = (
        frame for frame in frames() if frame.f_globals.get("__name__", "").split(".")[0] not in ("torch", "isoshard")
    )
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in own]


def fingerprints_of(arguments: Any) -> list[int]:
    plain = (t for t in tensors_in(arguments) if type(t) is Tensor and t.layout == torch.strided)
    return [_C.fingerprint(t.detach()) for t in plain if not t.is_meta and not t.is_nested]


@dataclass
class Forward:
    """One of the module that began the micro-batch."""

    is_reached: bool = False  # By a backward.
    has_effect: bool = False  # On the next forward.

    def watch(self, output: Any) -> None:
        def note(_: Tensor) -> None:
            self.is_reached = True

        outputs = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
        self.is_reached = not outputs
        for tensor in outputs:
            tensor.register_hook(note)


@dataclass
class Guess:
    """How a micro-batch began, and what it has done since."""

    places: list[list[tuple[str, int]]]  # Of its forwards until the first backward. The first may be a validation's.
    was_synchronising: bool
    is_from_loader: bool
    was_seeded_for_data: bool  # Otherwise, what it drew before its forward came from the script's generators.
    forwards: list[Forward] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)  # They are looked at only in a process's first step.
    # Draws after this may be for the next micro-batch.
    states_after_use: seeds.States | None = None
    # For activation checkpointing, which puts back the generators as they were before a forward reseeded them.
    reseedings: list[tuple[Unit, seeds.TorchStates, int]] = field(default_factory=list)

    def is_over(self, opener: Unit, intake: Intake, had_batch: bool) -> tuple[bool, bool]:
        """Whether the opener's forward, after a backward, begins the next micro-batch, and whether that is sure."""
        # Under no_sync, a step's last micro-batch often has lines of its own.
        is_last = opener.core.behaviour().sync_gradients and not self.was_synchronising
        is_same_loop = is_last or place_in_script() in self.places
        if intake.has_new_batch or not had_batch:
            return True, is_same_loop
        return is_same_loop, not is_same_loop or bool(intake.next_sources())

    def has_drawn_ahead(self) -> bool:
        before, self.states_after_use = self.states_after_use, None
        return before is not None and before.has_moved()
