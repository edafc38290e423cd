"""Joins the saves of a job's slices, such as its pipeline stages, into one checkpoint.

A slice cannot wait for the whole job: the other ranks may be saving to other folders, or not at all. So each writes its
own *part*, and the job's n-th parts in one folder are merged. A part waits for others only while the checkpoint that it
would replace has tensors that it lacks.
"""

import contextlib
import copy
import secrets
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from .._torch.internals import SET_DEFAULT_GROUP, data_file_sizes, forget_meshes, job_store
from .._torch.patching import around
from .._wrap.runtime.ranks import Ranks
from . import fingerprints
from .storage import locks, manifest
from .storage.home import MANIFEST, AnyHome, read_index
from .storage.locations import Remote, names_in, real_name

LABEL = "isoshard_part"  # The attribute of an index that has its `Label`.

# For each optimizer section, a digest of the parameters in each of its groups.
Groups = dict[str, list[str]]


class Label(TypedDict):
    """It lies on the index, and is a plain dictionary so that stock PyTorch can unpickle it."""

    save: str
    ranks: list[int]
    groups: Groups
    shards: str | None  # A digest of the labels of the DTensors in `extra`, if it has any.
    fingerprints: fingerprints.Fingerprints


_saves: Counter[tuple[str, str]] = Counter()


def name_of_next_save(home: AnyHome) -> str:
    """The same on all ranks of the job that have saved there as often."""
    job, path = _name_of_attempt(), real_name(home.path)
    _saves[job, path] += 1
    return f"{job}.{_saves[job, path]}"


def merged_groups(parts: list[Groups]) -> Groups:
    merged: Groups = {}
    for part in parts:
        for section, groups in part.items():
            known = merged.setdefault(section, [])
            known += [group for group in groups if group not in known]
    return merged


def require_same_shards(digests: list[str | None]) -> None:
    if len(set(digests)) > 1:
        raise RuntimeError(
            "isoshard: extra has other sharded tensors on some ranks than on the rest, and only one extra is kept. "
            "Give every rank the same keys, or pass those tensors as a model."
        )


def commit(home: AnyHome, staging: str, save_name: str, ranks: Ranks) -> None:
    """Collective."""
    start, has_warned = time.monotonic(), False

    def attempt() -> tuple[str | None, float]:
        return _try_to_commit(home, staging, save_name, ranks.in_job[0]), time.monotonic() - start

    while (outcome := ranks.first(attempt))[0] is not None:
        lacking, waited = outcome
        problem = f"{home.path} holds '{lacking}', which ranks {ranks.in_job} lack and no other rank has saved"
        if waited > locks.timeout_seconds():
            raise RuntimeError(f"isoshard: {problem}. Call save on every rank, or save to another folder.")
        if waited > 30 and not has_warned:
            has_warned = True
            warnings.warn(f"isoshard: {problem} yet. The save is waiting for them.", stacklevel=1)
        time.sleep(min(1, 0.02 + waited / 10))


def _label_of(index: Metadata | None) -> Any:
    return getattr(index, LABEL, {})


@contextmanager
def _turn_in_job(path: Remote) -> Iterator[None]:
    """An object store has no locks, so the slices use the job's own store."""
    key, mine = f"isoshard/turn/{_name_of_attempt()}/{path}", secrets.token_hex(6)
    pauses = locks.pauses(path)
    while job_store().compare_set(key, "", mine).decode() != mine:
        next(pauses)
    try:
        yield
    finally:
        job_store().set(key, "")


def _try_to_commit(home: AnyHome, staging: str, save_name: str, rank: int) -> str | None:
    """Returns the name of a tensor that would be lost, if it must wait."""
    with _turn_in_job(home.path) if isinstance(home.path, Remote) else home.turn():
        current = read_index(home.path)
        is_this_save = _label_of(current).get("save") == save_name
        if is_this_save and rank in _label_of(current)["ranks"]:
            return None
        in_force = _label_of(current)["ranks"] if is_this_save else []
        stagings = [home.path / name for name in home.stagings_of(save_name)]
        indices = {source / MANIFEST: read_index(source) for source in stagings if MANIFEST in names_in(source)}
        # A part that is in force may lose its staging folder at any moment.
        parts = {file: part for file, part in indices.items() if part and _label_of(part)["ranks"][0] not in in_force}
        if home.path / staging / MANIFEST not in parts:
            raise RuntimeError(
                f"another save has replaced or removed {home.path / staging}. Give each job a folder of its own."
            )
        if current is not None and is_this_save and (listing := home.manifest_in_force()):
            parts[listing] = current
        index = _merge(sorted(parts.values(), key=lambda part: min(_label_of(part)["ranks"])))
        if current is not None and len(_label_of(index)["ranks"]) < dist.get_world_size():
            for key in current.state_dict_metadata:
                if key.startswith("model") and key not in index.state_dict_metadata:
                    return key.partition(".")[2]
        known = {name: checksums for file in parts for name, checksums in manifest.read(file).items()}
        home.commit(staging, index, {name: known[name] for name in data_file_sizes(index)}, run=None)
        return None


def _merge(parts: list[Metadata]) -> Metadata:
    """Where several parts have a value under one name, the first part's is kept."""
    labels: list[Label] = [_label_of(part) for part in parts]
    if any(label["shards"] for label in labels):
        require_same_shards([label["shards"] for label in labels])
    groups = merged_groups([label["groups"] for label in labels])
    merged = copy.copy(parts[0])
    merged.state_dict_metadata, merged.planner_data, merged.storage_data = {}, {}, {}
    for part, label in zip(parts, labels, strict=True):
        new_keys = {}
        for key, info in part.state_dict_metadata.items():
            path = part.planner_data[key]
            if path[1:2] == ("param_groups",) and path[0] in groups:
                path = (*path[:2], groups[path[0]].index(label["groups"][path[0]][path[2]]), *path[3:])
            if (new_key := ".".join(map(str, path))) not in merged.state_dict_metadata:
                merged.state_dict_metadata[new_key], merged.planner_data[new_key] = info, path
                new_keys[key] = new_key
        for piece, place in part.storage_data.items():
            if piece.fqn in new_keys:
                merged.storage_data[MetadataIndex(new_keys[piece.fqn], piece.offset, piece.index)] = place
    ranks = sorted({rank for label in labels for rank in label["ranks"]})
    known = fingerprints.merged(label["fingerprints"] for label in labels)
    setattr(merged, LABEL, {**labels[0], "ranks": ranks, "groups": groups, "fingerprints": known})
    return merged


_ATTEMPT_KEY = "isoshard/attempt"

_own_start = ""  # Tells this rank from the one that had its number before a restart.


def _name_of_attempt() -> str:
    """All ranks of this attempt of the job know it, with no collective.

    torchrun keeps its store across restarts, and each of its agents counts them differently. So rank 0 draws a name as
    the process group starts, and leaves it in the store.
    """
    deadline = time.monotonic() + locks.timeout_seconds()
    while time.monotonic() < deadline:
        if name := _join_attempt():
            return name
        time.sleep(0.05)
    raise RuntimeError("isoshard: the job has restarted, and rank 0 has not said so. Import isoshard on every rank.")


def _join_attempt() -> str | None:
    """`None` until rank 0 has replaced an earlier attempt's name. With none there yet, any rank may draw it."""
    store = job_store()
    name = store.compare_set(_ATTEMPT_KEY, "", _own_start).decode()
    first_to_join = store.compare_set(f"{_ATTEMPT_KEY}/{name}/{dist.get_rank()}", "", _own_start).decode()
    if first_to_join == _own_start:
        return name
    if dist.get_rank() > 0:
        return None
    store.set(_ATTEMPT_KEY, _own_start)
    return _join_attempt()


def _begin_attempt() -> None:
    global _own_start
    _own_start = secrets.token_hex(6)
    forget_meshes()
    # Some stores, such as MPI's and etcd's, cannot compare and set. Only a save of a pipeline's stages needs that.
    with contextlib.suppress(RuntimeError, ValueError):
        if dist.get_rank() == 0 and dist.get_world_size() > 1 and dist.get_backend() != "fake":
            _join_attempt()


@around(*SET_DEFAULT_GROUP)
def _(set_group: Callable[[dist.ProcessGroup | None], None], pg: dist.ProcessGroup | None) -> None:
    """A job may destroy its process group, and start another with its ranks renumbered."""
    set_group(pg)
    if pg is not None:
        _begin_attempt()


if dist.is_initialized():
    _begin_attempt()
