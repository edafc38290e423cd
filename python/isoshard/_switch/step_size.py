"""M, the number of micro-batches in a step. It belongs to the run, and not to its number of ranks."""

import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from .._checkpoints import snapshots


@dataclass(frozen=True)
class StepSize:
    micro_batches: int  # 0 if only the script knows.
    # How the run was started. A resume needs these to tell a wish for another M from another number of ranks.
    accumulation: int
    ranks: int
    origin: str = ""

    @property
    def turns(self) -> int:
        """The micro-batches that each rank runs in a step, fillers included."""
        return -(-self.micro_batches // self.ranks)

    @property
    def saved(self) -> dict[str, int]:
        return {"micro_batches": self.micro_batches, "accumulation": self.accumulation, "ranks": self.ranks}


def choose(given: int | None, accumulation: int, ranks: int, saved: dict[str, Any] | None) -> StepSize:
    """`accumulation` is the script's, and `saved` is from the checkpoint that it resumes."""
    if given is not None:
        return StepSize(given, accumulation, ranks, "from --micro-batches")
    saved = saved if saved and saved["micro_batches"] else None
    if saved and (accumulation == saved["accumulation"] or accumulation * ranks == saved["micro_batches"]):
        return StepSize(saved["micro_batches"], accumulation, ranks, "from the checkpoint")
    if saved and ranks != saved["ranks"]:
        raise RuntimeError(
            f"isoshard: the checkpoint's steps have {saved['micro_batches']} micro-batches, from an accumulation of "
            f"{saved['accumulation']} on {saved['ranks']} ranks. Now the script asks for {accumulation} on {ranks}. "
            f"Pass --micro-batches {saved['micro_batches']} to go on with that run, or another number to change it."
        )
    return StepSize(accumulation * ranks, accumulation, ranks, "the accumulation times the ranks")


def choose_for_trainer(given: int | None, accumulation: int, ranks: int, saved: dict[str, Any] | None) -> StepSize:
    """As `choose`. Under --snapshots, a job keeps its first size even if it must start again on other ranks."""
    if (keeper := snapshots.current_keeper()) is None:
        return choose(given, accumulation, ranks, saved)
    size = choose(given, accumulation, ranks, keeper.step_size or saved)
    keeper.step_size = size.saved
    return size


def keep_for_own_loop(count: int, ranks: int) -> None:
    """No one chooses the ranks of a recovery, so a loop whose steps follow them must not become another run."""
    if (keeper := snapshots.current_keeper()) is None:
        return
    before = StepSize(**keeper.step_size, origin="") if keeper.step_size else StepSize(count, 0, ranks)
    if ranks != before.ranks and count * before.ranks == before.micro_batches * ranks:
        raise RuntimeError(
            f"isoshard: this job's steps had {before.micro_batches} micro-batches on {before.ranks} ranks, and have "
            f"{count} on the {ranks} that it has now. Loop over isoshard.micro_batches(model, {before.micro_batches}), "
            "or accumulate that number divided by the ranks."
        )
    keeper.step_size = StepSize(max(before.micro_batches, count), 0, ranks).saved  # An epoch's last step may be short.


def announce(micro_batches: int, origin: str) -> None:
    """Runs with another M are other runs, and nothing else would show that."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"isoshard: micro-batches in a step, over all ranks: {micro_batches} ({origin})", file=sys.stderr)
