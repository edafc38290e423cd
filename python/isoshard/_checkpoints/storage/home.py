"""The place of one checkpoint, which a save replaces so that there is a whole one at every moment.

A checkpoint is `.metadata` and the data files that it names. Each save gives its data files new names, so the old
checkpoint is untouched until one step replaces `.metadata`. The new manifest is there before that, and whichever
manifest describes the `.metadata` that is there is the one in force.
"""

import contextlib
import pickle
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from torch.distributed.checkpoint.metadata import Metadata

from ..._torch.internals import data_file_sizes
from ..unpickling import load_index
from . import manifest
from .locations import Location, Remote, flush, names_in, remove_all, write_whole
from .manifest import Checksum, Manifest

METADATA = ".metadata"
MANIFEST = "isoshard-manifest.json"
STAGING = ".isoshard-staging"
RETIRED = ".isoshard-retired"
LOCK = ".isoshard-lock"
DATA_SUFFIX = ".distcp"

# Where there are no locks, a staging folder that is this many seconds old is taken for a dead save's.
LONGEST_SAVE = 24 * 3600

# Each fits only the names that we give, and so not a user's backup.
_MANIFESTS = re.compile(r"isoshard-manifest(?:\.(next|[0-9a-f]{12}))?\.json")
_DATA_FILES = re.compile(r"__[0-9]+_[0-9]+\.([0-9a-f]{12})\.distcp")
_STAGINGS = re.compile(rf"{re.escape(STAGING)}(-[\w.]+-[0-9a-f]{{12}})?")

Place = TypeVar("Place", Path, Remote)


def new_staging_name(save_name: str) -> str:
    return f"{STAGING}-{save_name}-{secrets.token_hex(6)}"


def generation_of(staging_name: str) -> str:
    """What sets a save's files apart from every other's."""
    return staging_name.rpartition("-")[2]


def data_file_name(staging_name: str, rank: int) -> str:
    return f"__{rank}_0.{generation_of(staging_name)}{DATA_SUFFIX}"


def manifests_among(names: Iterable[str]) -> dict[str, str | None]:
    """Each with the word in the middle of its name."""
    return {name: match[1] for name in names if (match := _MANIFESTS.fullmatch(name))}


def stagings_among(names: Iterable[str]) -> list[str]:
    return list(filter(_STAGINGS.fullmatch, names))


def is_own_data_file(name: str) -> bool:
    """Stock PyTorch's have no random part."""
    return _DATA_FILES.fullmatch(name) is not None


def contents_of(place: Location) -> list[str]:
    """Some stores go on listing an emptied staging folder. Then a lost index would look like an unfinished save."""
    names = names_in(place)
    is_in_doubt = isinstance(place, Remote) and METADATA not in names
    emptied = [name for name in stagings_among(names) if is_in_doubt and not names_in(place / name)]
    return [name for name in names if name not in emptied]


def was_saved(names: Collection[str]) -> bool:
    """Whether a folder with these files has a checkpoint, if only a damaged one. A killed first save leaves none."""
    under_way = {"next", *map(generation_of, stagings_among(names))}
    if METADATA in names or not under_way.issuperset(manifests_among(names).values()):
        return True
    is_being_switched = manifests_among(names) or any(name.startswith(RETIRED) for name in names)
    generations = {match[1] for name in names if (match := _DATA_FILES.fullmatch(name))}
    return not is_being_switched and not under_way.issuperset(generations)


def serialise(index: Metadata, data_files: Manifest, run: str | None) -> tuple[bytes, bytes]:
    """The contents of `.metadata`, and of its manifest."""
    content = pickle.dumps(index)
    return content, manifest.encode({METADATA: Checksum.of_bytes(content), **data_files}, run)


def describe(place: Location, index: Metadata, data_files: Manifest, run: str | None = None) -> None:
    for name, content in zip((METADATA, MANIFEST), serialise(index, data_files, run), strict=True):
        write_whole(place / name, content)


def read_index(place: Location) -> Metadata | None:
    """`None` if there is none, or it is damaged."""
    try:
        content = (place / METADATA).read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        return None
    with contextlib.suppress(Exception):
        index: Metadata = load_index(content)
        data_file_sizes(index)
        return index
    return None


def files_listed_in(file: Location) -> Manifest:
    """Empty if the manifest is damaged, so that a good checkpoint can replace it."""
    try:
        return manifest.read(file)
    except (FileNotFoundError, RuntimeError):
        return {}


def describes_metadata(file: Location) -> bool:
    try:
        listed = files_listed_in(file)
        # In one request: a stream from an object store fails if another save replaces the object meanwhile.
        return bool(listed) and listed[METADATA] == Checksum.of_bytes((file.parent / METADATA).read_bytes())
    except FileNotFoundError:
        return False


class Home(ABC, Generic[Place]):
    def __init__(self, path: Place) -> None:
        self.path: Place = path

    def manifest_in_force(self) -> Place | None:
        """`None` for a checkpoint that stock PyTorch wrote."""
        names: list[str] = contents_of(self.path)
        under_way = {"next", *map(generation_of, stagings_among(names))}
        found = manifests_among(names)
        settled = [self.path / name for name, word in found.items() if word not in under_way]
        doubtful = [self.path / name for name in found] if len(found) > 1 or not settled else []
        return next(filter(describes_metadata, doubtful), next(iter(settled), None))

    def run(self) -> str | None:
        """The run of `Checkpoints` that saved it, as far as its manifest can be read."""
        with contextlib.suppress(FileNotFoundError, RuntimeError):
            if (file := self.manifest_in_force()) is not None:
                return manifest.decode(manifest.fetch(file), file)[1]
        return None

    def has_lost_manifest(self) -> bool:
        """Whether it is not stock PyTorch's checkpoint, and yet has no manifest that can be read."""
        if (file := self.manifest_in_force()) is not None:
            return not files_listed_in(file)
        return any(map(is_own_data_file, names_in(self.path)))

    def require_replaceable(self) -> None:
        """Other programs have a `.metadata` too."""
        names = names_in(self.path)
        is_checkpoint = manifests_among(names) or any(name.endswith(DATA_SUFFIX) for name in names)
        if METADATA in names and not is_checkpoint and read_index(self.path) is None:
            raise RuntimeError(f"{self.path / METADATA} is not a checkpoint's, and would be lost. Save elsewhere.")

    def stagings_of(self, save_name: str) -> list[str]:
        return [name for name in stagings_among(names_in(self.path)) if name.startswith(f"{STAGING}-{save_name}-")]

    def _remove_data_files(self, names: Iterable[str], in_force: Collection[str]) -> None:
        unused = [name for name in names if name not in in_force and name.endswith(DATA_SUFFIX)]
        remove_all(self.path, [name for name in unused if Path(name).name == name])

    def _remove_checkpoint(self) -> None:
        """The index goes first, so that a kill leaves nothing that loads. The manifest lists the rest, so goes last."""
        (self.path / METADATA).unlink(missing_ok=True)
        flush(self.path)
        for name in manifests_among(names_in(self.path)):
            self._remove_data_files(files_listed_in(self.path / name), ())
            (self.path / name).unlink(missing_ok=True)

    def hold(self, manifest_file: Place) -> contextlib.AbstractContextManager[object]:
        """Meanwhile no save removes the checkpoint's files, where there are locks."""
        return contextlib.nullcontext()

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """One job at a time, where there are locks."""
        return contextlib.nullcontext()

    def folder_for_data(self, staging_name: str) -> Place:
        return self.path

    @abstractmethod
    def stamp(self) -> object:
        """It changes when another checkpoint comes into force."""

    @abstractmethod
    def stage(self, staging_name: str) -> None:
        """Makes the folder in which a save's ranks leave word for each other."""

    @abstractmethod
    def commit(self, staging_name: str, index: Metadata, data_files: Manifest, run: str | None) -> None:
        """Call it during a turn. The data files are any save's that is staged or in force."""

    @abstractmethod
    def discard(self, staging_name: str, /) -> None:
        """Removes what that save has written, unless it is in force."""

    @abstractmethod
    def remove(self, run: str) -> None:
        """Removes that run's checkpoint, unless it is in use, and then sweeps. Other files stay."""

    @abstractmethod
    def sweep(self, run: str) -> None:
        """Removes what killed saves have left, and the folder if it is then empty. That run has no save under way."""


AnyHome = Home[Path] | Home[Remote]
