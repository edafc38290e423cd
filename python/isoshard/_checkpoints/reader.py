"""Opens a checkpoint, ours or stock PyTorch's: checks its index, and finds the model and optimizer in it."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from .._torch.internals import data_file_sizes
from .._wrap.parameters.slots import plain_name
from .._wrap.runtime.ranks import Ranks
from .reading import DataFiles
from .storage import home_at, manifest
from .storage.home import METADATA, contents_of, is_own_data_file, was_saved
from .storage.locations import AnyPath, Location, Remote, full_name, names_in, once_visible, require_reachable, sizes_in
from .storage.manifest import Checksum, Damaged, Manifest
from .unpickling import ForbiddenName, load_index
from .writing import KeyPath

# How often to start again because a save has switched checkpoints just as this one was being read.
ATTEMPTS = 20


class _SeenCheckpoint(NamedTuple):
    """What one rank finds."""

    checksum: Checksum  # The index's.
    has_manifest: bool
    path: str
    inode: int  # With the path, it tells copies apart.


class Reader(ExitStack):
    """While it is open, no save removes the files of a checkpoint in a folder."""

    def __init__(self, path: AnyPath, ranks: Ranks, weights_only: bool = True) -> None:
        """Collective. When it returns, the index has been verified, and all data files have their sizes."""
        super().__init__()
        self._ranks, self.weights_only = ranks, weights_only
        for attempts_left in reversed(range(ATTEMPTS)):
            ranks.each(lambda: self._find(path))
            try:
                return self._open()
            except RuntimeError:
                self.close()
                if not attempts_left or not self.was_replaced():
                    raise

    def was_replaced(self) -> bool:
        """Collective."""
        return any(self._ranks.each(self._has_changed))

    def _has_changed(self) -> bool:
        return self._home.stamp() != self._stamp

    def _find(self, path: AnyPath) -> None:
        self._home: Any = home_at(path)
        self.path: Location = self._home.path
        self._stamp = self._home.stamp()

    def _open(self) -> None:
        ranks = self._ranks
        first = ranks.first(self._look)
        # Only what rank 0 has seen in the same folder is worth waiting for.
        is_waiting = ranks.rank > 0 and first.path == full_name(self.path)
        self._gives_up = self._has_changed if is_waiting else lambda: True
        look = functools.partial(once_visible, self.path, lambda: self._look_for(first), self._gives_up)
        seen = ranks.each(look if ranks.rank else lambda: first)
        # Hosts may each have a copy, whose readers then share its checking.
        sharers = [rank for rank, theirs in enumerate(seen) if theirs == seen[ranks.rank]]
        ranks.each(lambda: self._parse(checks_sizes=ranks.rank == sharers[0]))
        share = sorted(self._listed.items())[sharers.index(ranks.rank) :: len(sharers)]
        ranks.each(lambda: self._verify_whole_files(dict(share)))

    def _look(self) -> _SeenCheckpoint:
        self._manifest_file = listing = self._home.manifest_in_force()
        if listing is not None and self._ranks.rank == 0:
            self.enter_context(self._home.hold(listing))
        file = self.path / METADATA
        self._manifest_bytes = b"" if listing is None else manifest.fetch(listing)
        try:
            self._index_bytes = file.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            if was_saved(contents_of(self.path)):
                raise Damaged.because(file, "is missing") from None
            require_reachable(self.path)
            raise RuntimeError(
                f"there is no checkpoint in {self.path}: it has no {METADATA}. Give the folder."
            ) from None
        if self._has_changed():
            raise RuntimeError(f"{self.path} is replaced too often to be opened. Load another checkpoint.")
        inode = 0 if isinstance(file, Remote) else file.stat().st_ino
        return _SeenCheckpoint(Checksum.of_bytes(self._index_bytes), listing is not None, full_name(self.path), inode)

    def _look_for(self, first: _SeenCheckpoint) -> _SeenCheckpoint:
        own = self._look()
        if own.checksum != first.checksum or (own.path == first.path and own.has_manifest != first.has_manifest):
            raise RuntimeError(
                f"ranks are loading different checkpoints: rank 0 from {first.path}, and rank {self._ranks.rank} "
                f"from {own.path}. Give all the same one."
            )
        return own

    def _parse(self, checks_sizes: bool) -> None:
        content, self._index_bytes, file = self._index_bytes, b"", self.path / METADATA
        self._listed: Manifest = {}
        self.run: str | None = None
        checksum = Checksum.of_bytes(content)
        if self._manifest_file is not None:
            self._listed, self.run = manifest.decode(self._manifest_bytes, self._manifest_file)
            self._manifest_bytes = b""
            manifest.require_same(file, checksum, self._listed.pop(METADATA))
        try:
            self._metadata: Metadata = load_index(content, self.weights_only)
            sizes = data_file_sizes(self._metadata)
        except ForbiddenName as error:
            raise RuntimeError(f"isoshard: {file} {error}") from None
        except Exception as error:
            if self._manifest_file is None and any(map(is_own_data_file, names_in(self.path))):
                raise Damaged.because(file, "cannot be read, and its manifest is lost") from error
            raise RuntimeError(
                f"{file} is damaged, or is from a newer torch ({error!r}). "
                "Load it with the torch that saved it, or load another checkpoint."
            ) from error
        if self._manifest_file is not None and (unlisted := sizes.keys() - self._listed.keys()):
            raise Damaged.because(self._manifest_file, f"was altered: it does not list {min(unlisted)}")
        if self._manifest_file is None and any(map(is_own_data_file, sizes)):
            self._require_waiver(checksum)
        if checks_sizes:
            once_visible(self.path, lambda: self._require_sizes(sizes), self._gives_up)
        self.data = DataFiles(self.path, self._metadata, self._listed, self._gives_up, self.weights_only)
        nesting = self._metadata.planner_data or {}
        self.paths: dict[str, KeyPath] = {key: nesting.get(key, (key,)) for key in self._metadata.state_dict_metadata}

    def _require_waiver(self, index: Checksum) -> None:
        """A file serves the commands too. Its name fits one index, so it does nothing for a later save."""
        waiver = self.path / f"isoshard-unverified-{index.sha256[:12]}"
        if waiver.name not in names_in(self.path):
            raise Damaged(
                f"isoshard: {self.path} has lost its manifest, so it counts as damaged. Restore it from a copy, or "
                f"load another checkpoint. To load it all the same, create the empty file {waiver}"
            )

    def _require_sizes(self, needed: dict[str, int]) -> None:
        found = sizes_in(self.path)
        for name, size in needed.items():
            listed = self._listed.get(name)
            manifest.require_size(self.path / name, found.get(name), size if listed is None else listed.size)
            if listed is not None and found[name] != listed.size:
                raise Damaged.altered(self.path / name)

    def _verify_whole_files(self, share: Manifest) -> None:
        """Version 1 has no checksums of pieces."""
        for name, expected in share.items():
            if isinstance(expected, Checksum):
                manifest.require_same(self.path / name, Checksum.of(self.path / name), expected)

    def tensor_info(self, key: str) -> TensorStorageMetadata | None:
        info = self._metadata.state_dict_metadata[key]
        return info if isinstance(info, TensorStorageMetadata) else None

    def read_whole(self, keys: Mapping[KeyPath, str]) -> Any:
        """`None` if there are no keys."""
        if not keys:
            return None
        values = self.data.read(dict.fromkeys(keys.values()))
        return nest({path: values[key] for path, key in keys.items()})

    def under(self, section: KeyPath) -> dict[KeyPath, str]:
        """The keys in a section, by their paths within it."""
        return {path[len(section) :]: key for key, path in self.paths.items() if path[: len(section)] == section}

    def optimizer_sections(self) -> list[KeyPath]:
        return sorted({path[: path.index("param_groups")] for path in self.paths.values() if "param_groups" in path})

    def model_keys(self, wanted: Collection[str] = ()) -> dict[str, str]:
        """The model's keys, by plain name. Trainers put the model at the top, under "model", or deeper."""
        sections = Counter(path[:-1] for key, path in self.paths.items() if self.tensor_info(key))
        others = [(*section, "state") for section in self.optimizer_sections()]
        others += [section for section in sections if section and str(section[0]).startswith("isoshard_")]
        candidates = [section for section in sections if not any(section[: len(other)] == other for other in others)]
        if not candidates:
            raise RuntimeError(f"the checkpoint in {self.path} holds no model.")

        def likelihood(section: KeyPath) -> tuple[bool, int, int]:
            return section[-1:] == ("model",), len(self.keys_in(section, wanted).keys() & wanted), sections[section]

        return self.keys_in(max(candidates, key=likelihood), wanted)

    def keys_in(self, section: KeyPath, wanted: Collection[str]) -> dict[str, str]:
        """By plain name."""
        keys = {plain_name(".".join(map(str, path))): key for path, key in self.under(section).items()}
        if not section:  # The model's keys lie beside other sections.
            keys = {name: key for name, key in keys.items() if len(self.paths[key]) == 1}
        has_ddp_prefix = all(name.startswith("module.") for name in keys) and not any(name in wanted for name in keys)
        return {name.removeprefix("module.") if has_ddp_prefix else name: key for name, key in keys.items()}


def nest(values: dict[Any, Any]) -> Any:
    """Rebuilds dicts and lists from values by path. An integer in a path is a place in a list."""
    if () in values:
        return values[()]
    children: dict[str | int, dict[KeyPath, Any]] = {}
    for path, value in values.items():
        children.setdefault(path[0], {})[path[1:]] = value
    if all(isinstance(step, int) for step in children):
        return [nest(children[step]) for step in sorted(children)]
    return {step: nest(child) for step, child in children.items()}
