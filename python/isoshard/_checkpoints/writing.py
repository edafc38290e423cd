"""Writes a distributed checkpoint with torch's planner and writer.

`dcp.save` would do the same over the process group, where a wait for a lost rank cannot be ended or explained.
"""

import pickle
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from .._ranks import Ranks


class _Mail:
    """Plans grow with the model, and only rank 0 needs them all. So they pass through the folder, not to every rank."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._own: dict[str, Any] = {}

    def send(self, subject: str, receiver: int, value: Any) -> None:
        if receiver == self._rank:
            self._own[subject] = value
        else:
            (self._folder / f"{subject}.{self._rank}.{receiver}").write_bytes(pickle.dumps(value))

    def receive(self, subject: str, sender: int) -> Any:
        if sender == self._rank:
            return self._own.pop(subject)
        return pickle.loads((self._folder / f"{subject}.{sender}.{self._rank}").read_bytes())


def write(state: dict[str, Any], staging: Path, ranks: Ranks) -> None:
    """Collective."""
    planner, writer = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True), dcp.FileSystemWriter(staging)
    mail, is_first = _Mail(staging, ranks.rank), ranks.rank == 0

    def propose() -> None:
        planner.set_up_planner(state, storage_meta=writer.storage_meta(), is_coordinator=is_first)
        writer.set_up_storage_writer(is_first, rank=ranks.rank)
        mail.send("proposal", 0, writer.prepare_local_plan(planner.create_local_plan()))

    def deal() -> None:
        plans, index = planner.create_global_plan([mail.receive("proposal", rank) for rank in range(ranks.count)])
        mail.send("index", 0, index)
        for rank, plan in enumerate(writer.prepare_global_plan(plans)):
            mail.send("plan", rank, plan)

    def write_own() -> None:
        try:
            mail.send("places", 0, writer.write_data(planner.finish_plan(mail.receive("plan", 0)), planner).wait())
        except RuntimeError as error:
            # Torch's writer reports a full disk as a failed check, with the real error behind it.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def finish() -> None:
        writer.finish(mail.receive("index", 0), [mail.receive("places", rank) for rank in range(ranks.count)])

    ranks.each(propose)
    ranks.first(deal)
    ranks.each(write_own)
    ranks.first(finish)
