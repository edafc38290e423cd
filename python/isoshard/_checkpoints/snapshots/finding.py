"""Finds the newest snapshot that is whole on the hosts that a job has now, and shows it to `load` as one checkpoint."""

import contextlib
import functools
import io
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..storage import home, manifest
from ..storage.locations import Remote
from ..storage.manifest import Damaged, Manifest
from .hosts import Hosts
from .writing import DESCRIPTION, NOTE, snapshots_in

VERSION = 1


@dataclass(frozen=True)
class Found:
    name: str
    location: Remote
    note: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.note["progress"]["step"])

    @property
    def place(self) -> dict[str, Any]:
        """What a trainer must know before it has a model."""
        return dict(self.note["place"])


def newest_whole(hosts: Hosts, folder: Path) -> Found | None:
    """Collective."""
    channel, describers = hosts.channel, defaultdict(list)
    described = channel.each(lambda: [*filter(_is_described, map(folder.joinpath, snapshots_in(folder)))] * hosts.leads)
    for rank, paths in enumerate(described):
        for path in paths:
            describers[path.name].append(rank)
    for name in sorted(describers, key=lambda name: (int(name.split("-")[1]), name), reverse=True):
        path = folder / name
        hosts.spread([path / each for each in DESCRIPTION], describers[name])
        listed = manifest.read(path / home.MANIFEST)
        holders = defaultdict(list)
        for rank, names in enumerate(channel.each(functools.partial(_intact_data_files, hosts, path, listed))):
            for file in names:
                holders[file].append(rank)
        if holders.keys() == listed.keys() - {*DESCRIPTION}:
            # Rank 0's file has the values that are not sharded, which every rank needs.
            hosts.spread([path / (first := home.data_file_name(name, 0))], holders.pop(first))
            sources = {file: ranks for file, ranks in holders.items() if {*ranks}.isdisjoint(hosts.own)}
            note = require_known(json.loads((path / NOTE).read_bytes()), path / NOTE)
            return Found(name, Remote(_Files(hosts, path, listed, sources), name), note)
    return None


def require_known(content: dict[str, Any], file: Path) -> dict[str, Any]:
    if content["version"] != VERSION:
        raise RuntimeError(f"isoshard: {file} has version {content['version']!r}. Upgrade isoshard.")
    return content


def _is_described(path: Path) -> bool:
    with contextlib.suppress(OSError, Damaged, KeyError):
        listed = manifest.read(path / home.MANIFEST)
        return all(_is_intact(path / name, listed) for name in (NOTE, home.METADATA))
    return False


def _intact_data_files(hosts: Hosts, path: Path, listed: Manifest) -> list[str]:
    present = sorted(file.name for file in path.glob(f"*{home.DATA_SUFFIX}") if file.name in listed)
    return [name for name in hosts.share_of(present) if _is_intact(path / name, listed)]


def _is_intact(file: Path, listed: Manifest) -> bool:
    with contextlib.suppress(OSError, Damaged):
        manifest.require_intact(file, listed[file.name])
        return True
    return False


class _Files:
    """As much of an fsspec file system as a load uses. A file that this host lacks is read from a rank that has it."""

    protocol = "snapshot"

    def __init__(self, hosts: Hosts, path: Path, listed: Manifest, sources: dict[str, list[int]]) -> None:
        self._hosts, self._path, self._sources = hosts, path, sources
        self._sizes = {name: each.size for name, each in listed.items()}
        self._sizes[home.MANIFEST] = (path / home.MANIFEST).stat().st_size

    def unstrip_protocol(self, key: str) -> str:
        return f"the snapshot {key}"

    def ls(self, key: str, detail: bool) -> list[Any]:
        return [{"name": name, "size": size} if detail else name for name, size in self._sizes.items()]

    def size(self, key: str) -> int:
        return self._sizes[Path(key).name]

    def ukey(self, key: str) -> str:
        return key

    def cat_file(self, key: str) -> bytes:
        return (self._path / Path(key).name).read_bytes()

    def open(self, key: str, mode: str, block_size: int) -> io.BufferedReader:
        file = self._path / Path(key).name
        if (ranks := self._sources.get(file.name)) is None:
            return file.open("rb")
        return io.BufferedReader(_Stream(self._hosts, ranks[self._hosts.channel.rank % len(ranks)], file))


class _Stream(io.RawIOBase):
    def __init__(self, hosts: Hosts, rank: int, file: Path) -> None:
        self._read = functools.partial(hosts.channel.read, rank, str(file.relative_to(hosts.folder)))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._position += (count := self._read(self._position, memoryview(buffer).cast("B")))
        return count
