"""Writes a distributed checkpoint with torch's planner and writer.

`dcp.save` would do the same over the process group, where a wait for a lost rank cannot be ended or explained.
"""

import pickle
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.tensor import DTensor

from .._compat.torch_internals import complete_index, local_of
from .._runtime.ranks import Ranks
from . import fingerprints
from .coverage import is_covered
from .fingerprints import Fingerprints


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


def write(
    state: dict[str, Any], own: Fingerprints, staging: Path, ranks: Ranks
) -> tuple[Metadata, Fingerprints] | None:
    """Collective. Gives rank 0 the index, and all ranks' fingerprints. The files are not yet flushed."""
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    writer = dcp.FileSystemWriter(staging, sync_files=False)
    mail, is_first = _Mail(staging, ranks.rank), ranks.rank == 0
    results = []

    def propose() -> None:
        planner.set_up_planner(state, storage_meta=writer.storage_meta(), is_coordinator=is_first)
        writer.set_up_storage_writer(is_first, rank=ranks.rank)
        _require_reduced(planner.state_dict)
        plan = planner.create_local_plan()
        _require_true_pieces(plan, planner.state_dict)
        mail.send("proposal", 0, (writer.prepare_local_plan(plan), own))

    def deal() -> None:
        proposals, each = zip(*[mail.receive("proposal", rank) for rank in range(ranks.count)], strict=True)
        known = fingerprints.merged(each)
        _require_covered(proposals)
        plans, index = planner.create_global_plan(list(proposals))
        results.append((index, known))
        for rank, plan in enumerate(writer.prepare_global_plan(plans)):
            mail.send("plan", rank, plan)

    def write_own() -> None:
        try:
            mail.send("places", 0, writer.write_data(planner.finish_plan(mail.receive("plan", 0)), planner).wait())
        except RuntimeError as error:
            # Torch's writer reports a full disk as a failed check, with the real error behind it.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def finish() -> None:
        # Torch's `finish` would also write the index, whose data files are still to be renamed.
        places = [place for rank in range(ranks.count) for place in mail.receive("places", rank)]
        complete_index(results[0][0], places, writer)

    ranks.each(propose)
    ranks.first(deal)
    ranks.each(write_own)
    ranks.first(finish)
    return results[0] if results else None


def _require_reduced(values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements):
            raise RuntimeError(f"'{key}' is placed as {value.placements}, so no rank has its values. Redistribute it.")


def _require_true_pieces(plan: dcp.SavePlan, values: dict[str, Any]) -> None:
    """Torch works out a DTensor's piece from its placements, and never looks at what the rank holds."""
    elements: Counter[str] = Counter()
    for item in plan.items:
        elements[item.index.fqn] += item.tensor_data.chunk.sizes.numel() if item.tensor_data else 0
    for key, value in values.items():
        if not isinstance(value, DTensor) or value.device_mesh.get_coordinate() is None:
            continue
        if elements[key] != local_of(value).numel():
            raise RuntimeError(
                f"'{key}' has shape {list(value.shape)} and is placed as {value.placements}, which does not fit this "
                f"rank's {list(local_of(value).shape)}. Give DTensor.from_local the shape and stride of the whole."
            )


def _require_covered(proposals: Sequence[dcp.SavePlan]) -> None:
    tensors: dict[str, TensorStorageMetadata] = {}
    seen = set()
    for item in (item for plan in proposals for item in plan.items):
        if item.tensor_data is not None and item.index not in seen:
            seen.add(item.index)
            data = item.tensor_data
            tensors.setdefault(item.index.fqn, TensorStorageMetadata(data.properties, data.size, [])).chunks.append(
                data.chunk
            )
    for key, tensor in tensors.items():
        if not is_covered(tensor):
            raise RuntimeError(
                f"the {len(proposals)} ranks in this save do not hold each element of '{key}' once. Save on all the "
                "ranks that share the model, and before destroy_process_group."
            )
