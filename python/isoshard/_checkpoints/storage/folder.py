"""A checkpoint in a file system, where one rename replaces `.metadata`.

Other jobs may use the folder too. Each save is written in a staging folder of its own, and they take turns to switch. A
manifest that is no longer in force is *retired*: its files go once no load holds a lock on it. No other file is
removed.
"""

import contextlib
import functools
import math
import os
import secrets
import shutil
from pathlib import Path

from torch.distributed.checkpoint.metadata import Metadata

from ..._torch.internals import data_file_sizes
from . import home, locks
from .home import LOCK, MANIFEST, METADATA, RETIRED, Home, describes_metadata, files_listed_in, stagings_among
from .locations import flush, names_in, once_visible
from .manifest import Manifest

_NEXT_MANIFEST = "isoshard-manifest.next.json"


class Folder(Home[Path]):
    _staging_lock: locks.Lock | None = None  # It tells other jobs that the staging folder is not a dead save's.

    def stamp(self) -> object:
        def identity(name: str) -> tuple[int, int] | None:
            with contextlib.suppress(OSError):
                status = (self.path / name).stat()
                return status.st_ino, status.st_mtime_ns
            return None

        return [identity(name) for name in (METADATA, MANIFEST, _NEXT_MANIFEST)]

    def hold(self, manifest_file: Path) -> contextlib.AbstractContextManager[object]:
        return contextlib.closing(locks.Lock(manifest_file, is_shared=True))

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return locks.turn(self.path / LOCK)

    def stage(self, staging_name: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with self.turn():
            self._tidy()
            (self.path / staging_name).mkdir()
            self._staging_lock = locks.Lock(self.path / staging_name / LOCK, creates=True)

    def folder_for_data(self, staging_name: str) -> Path:
        return self.path / staging_name

    def commit(self, staging_name: str, index: Metadata, data_files: Manifest, run: str | None) -> None:
        folder, draft = self.path, self.path / staging_name / "next"
        self._tidy()
        draft.mkdir(exist_ok=True)
        home.describe(draft, index, data_files, run)
        stock_index = None if describes_metadata(folder / MANIFEST) else home.read_index(folder)
        # First, so that whatever a kill leaves in the folder is listed.
        os.replace(draft / MANIFEST, folder / _NEXT_MANIFEST)
        present = set(names_in(folder))
        stagings = {home.generation_of(name): folder / name for name in stagings_among(present)}
        for name in data_files.keys() - present:
            staging = stagings[name.split(".")[1]]
            once_visible(staging, functools.partial(os.replace, staging / name, folder / name))
        flush(folder)
        os.replace(draft / METADATA, folder / METADATA)
        flush(folder)

        # The new checkpoint is in force. Whatever fails from here on, the next save tidies up.
        with contextlib.suppress(OSError):
            for name in home.manifests_among(present).keys() - {MANIFEST, _NEXT_MANIFEST}:  # Copied from a bucket.
                _retire(folder / name)
            self._tidy()
            self._remove_data_files(data_file_sizes(stock_index) if stock_index else (), data_files)
            flush(folder.parent)

    def discard(self, staging_name: str) -> None:
        if self._staging_lock is not None:
            self._staging_lock.close()
        shutil.rmtree(self.path / staging_name, ignore_errors=True)

    def remove(self, run: str) -> None:
        stagings = stagings_among(names_in(self.path))
        if all(map(_is_unused, [self.path / MANIFEST, *(self.path / name / LOCK for name in stagings)])):
            with self.turn():
                self._tidy()
                self._remove_checkpoint()
            self.sweep(run)

    def sweep(self, run: str) -> None:
        with contextlib.suppress(OSError):  # Such as a folder that is not empty.
            with self.turn():
                self._tidy()
            self.path.rmdir()

    def _tidy(self) -> None:
        """Finishes or undoes an interrupted switch, and removes what no one needs."""
        folder = self.path
        if describes_metadata(folder / _NEXT_MANIFEST):
            _retire(folder / MANIFEST)
            os.replace(folder / _NEXT_MANIFEST, folder / MANIFEST)
        _retire(folder / _NEXT_MANIFEST)
        unused = list(filter(_is_unused, folder.glob(f"{RETIRED}-{'[0-9a-f]' * 12}.json")))
        in_force = files_listed_in(folder / MANIFEST) if unused else {}
        for retired in unused:
            self._remove_data_files(files_listed_in(retired), in_force)
            retired.unlink()
        for name in stagings_among(names_in(folder)):
            if _is_unused(folder / name / LOCK, home.LONGEST_SAVE):
                shutil.rmtree(folder / name, ignore_errors=True)


def _is_unused(file: Path, age_without_locks: float = -math.inf) -> bool:
    try:
        lock = locks.Lock(file)
        return lock.is_held and (lock.is_real or locks.age_of(file) > age_without_locks)
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _retire(file: Path) -> None:
    if file.exists():
        os.replace(file, file.with_name(f"{RETIRED}-{secrets.token_hex(6)}.json"))
