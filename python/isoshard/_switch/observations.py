"""What a run has shown so far that depends on the ranks, or may. `audit` reports it."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .. import _C
from .._torch.internals import saved_buffers

# Whether each is an error, by its cause and its fix.
Findings = dict[tuple[str, str], bool]


class Observations:
    def __init__(self) -> None:
        self.findings: Findings = {}
        self.of_loaders: Findings = {}  # These count only if the next forward is for training.
        self._buffers: dict[str, tuple[Tensor, Tensor]] = {}  # Each with its values before the first forward.
        self._penalties = 0
        self._random_forwards: int | None = None

    def note_training_forward(self) -> None:
        self.findings |= self.of_loaders
        self.of_loaders = {}

    def remember_buffers(self, modules: Iterable[nn.Module]) -> None:
        saved = (pair for module in modules for pair in saved_buffers(module))
        self._buffers = {
            name: (b, b.clone(memory_format=torch.contiguous_format)) for name, b in saved if type(b) is Tensor
        }

    def compare_buffers(self, for_last_time: bool) -> None:
        """A buffer that has changed is state that passes from one micro-batch to the next."""
        for name, (buffer, before) in self._buffers.items():
            if buffer.shape == before.shape and _C.fingerprint(buffer.contiguous()) != _C.fingerprint(before):
                cause = f"the buffer '{name}' changes with each rank's own micro-batches"
                self.findings[cause, "Freeze it while training, or update it after the step."] = True
                break
        self._buffers = {} if for_last_time else self._buffers

    def note_backward(self, has_penalty: bool, has_forward: bool) -> None:
        """A penalty on a shard counts once for all ranks, so it has no place among the micro-batches."""
        self._penalties += has_penalty
        if has_penalty and (has_forward or self._penalties > 1):
            fix = "Give it one backward of its own after the step's last micro-batch, or compute it in the forward."
            self.findings["a micro-batch's loss has a penalty on a sharded parameter", fix] = True

    def note_micro_batch(self, random_forwards: int) -> None:
        if self._random_forwards not in (None, random_forwards):
            cause = "the micro-batches of a step have different numbers of forwards that draw random numbers"
            self.findings[cause, "Run a forward that is not for training under torch.no_grad()."] = True
        self._random_forwards = random_forwards
