"""The job's folder on each host. Ranks that see the same folder count as one host, and the lowest one leads them."""

import fcntl
import functools
import os
import secrets
import shutil
import socket
import stat
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from ..storage.locations import flush
from .channel import BLOCK, Channel

Item = TypeVar("Item")

_NAME, _LOCK = "host", "lock"
_LOCK_SECONDS = 5  # The last attempt's leader may still be dying.


def create(file: Path) -> Path:
    """Makes it, and its folder, for this user alone."""
    file.parent.mkdir(0o700, exist_ok=True)
    file.touch(0o600)
    return file


def write_privately(file: Path, content: bytes) -> None:
    """A reader finds all of it, or what was there before."""
    (draft := create(file.with_name(f"{file.name}.draft"))).write_bytes(content)
    os.replace(draft, file)


class Hosts:
    def __init__(self, channel: Channel) -> None:
        """Collective."""
        self.channel, self.folder = channel, channel.folder
        channel.each(self._open)
        name = os.environ.get("ISOSHARD_HOST") or socket.gethostname()
        seen = channel.each(lambda: ((self.folder / _NAME).read_text(), name))
        members = defaultdict(list)
        for rank, (token, _) in enumerate(seen):
            members[token].append(rank)
        self.names = {token: seen[ranks[0]][1] for token, ranks in members.items()}
        self.ranks = list(members.values())  # Each host's.
        self.index = next(index for index, ranks in enumerate(self.ranks) if channel.rank in ranks)
        self.own = self.ranks[self.index]
        self.leads = channel.rank == self.own[0]
        channel.each(self._lock)

    def share_of(self, items: Iterable[Item]) -> list[Item]:
        """This rank's part of work that its host has."""
        return list(items)[self.own.index(self.channel.rank) :: len(self.own)]

    def wards(self) -> list[int]:
        """The ranks whose files this rank keeps a copy of. Their host is far away, as neighbours fail together."""
        count = len(self.ranks)
        return self.share_of(self.ranks[(self.index + count // 2) % count] if count > 1 else ())

    def copy_from(self, rank: int, file: Path) -> None:
        """Copies that rank's file of the same name."""
        name, block = str(file.relative_to(self.folder)), memoryview(bytearray(BLOCK))
        with (draft := create(file.with_name(f"{file.name}.draft"))).open("wb") as stream:
            while count := self.channel.read(rank, name, stream.tell(), block):
                stream.write(block[:count])
        flush(draft)
        os.replace(draft, file)

    def spread(self, files: list[Path], holders: Iterable[int]) -> None:
        """Collective. Copies the files from those ranks' hosts to all others, whose number doubles in each round."""
        known = set(holders)
        having = [ranks[0] for ranks in self.ranks if not known.isdisjoint(ranks)]
        lacking = [ranks[0] for ranks in self.ranks if known.isdisjoint(ranks)]

        def copy(sources: dict[int, int]) -> None:
            for file in files if self.channel.rank in sources else ():
                self.copy_from(sources[self.channel.rank], file)

        while sources := dict(zip(lacking, having, strict=False)):
            self.channel.each(functools.partial(copy, sources))
            having, lacking = having + lacking[: len(sources)], lacking[len(sources) :]

    def leave(self, removes_all: bool) -> None:
        if self.leads and removes_all:
            shutil.rmtree(self.folder, ignore_errors=True)
        if self.leads:
            os.close(self._descriptor)

    def _open(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        status = self.folder.lstat()
        # A snapshot holds pickles, so one that another user could have put there could run code.
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise RuntimeError(
                f"{self.folder} is not a folder that only this user can reach. Remove it, or give --snapshots "
                "another folder, on a file system that has permissions."
            )
        (draft := create(self.folder / f"{_NAME}.{(token := secrets.token_hex(8))}")).write_text(token)
        try:
            os.link(draft, self.folder / _NAME)
        except FileExistsError:
            pass
        finally:
            draft.unlink()

    def _lock(self) -> None:
        """Unlike `flock`, this lock is not inherited by a loader's workers, which may outlive a killed rank."""
        if not self.leads:
            return
        self._descriptor, deadline = os.open(create(self.folder / _LOCK), os.O_RDWR), time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            try:
                return fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                time.sleep(0.05)
        raise RuntimeError(
            f"another job with the same command is using {self.folder}. End it, or give this one another --rdzv-id or "
            "another folder."
        )
