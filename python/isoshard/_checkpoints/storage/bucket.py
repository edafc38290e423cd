"""A checkpoint in an object store, which has no rename and no locks, and shows an object whole or not at all.

Data files go straight to their last place. A commit writes a manifest under a name of its own, and then `.metadata`. A
save's staging folder is there from before its first object until after its commit, and protects them all.
"""

import contextlib
import time

from torch.distributed.checkpoint.metadata import Metadata

from ..._torch.internals import data_file_sizes
from . import home
from .home import LOCK, METADATA, Home, describes_metadata, files_listed_in, generation_of, stagings_among
from .locations import Remote, names_in, write_whole
from .manifest import Manifest


class Bucket(Home[Remote]):
    def stamp(self) -> object:
        try:
            return self.path.fs.ukey((self.path / METADATA).key)
        except FileNotFoundError:
            return None

    def require_replaceable(self) -> None:
        super().require_replaceable()
        if self.path.speaks("ftp", "sftp", "smb") and self.stamp() is not None:
            raise RuntimeError(
                f"{self.path} overwrites a file in place, so a kill could lose the checkpoint there. Save to a new "
                "folder each time, as Checkpoints does."
            )

    def stage(self, staging_name: str) -> None:
        write_whole(self.path / staging_name / LOCK, str(time.time()).encode())

    def commit(self, staging_name: str, index: Metadata, data_files: Manifest, run: str | None) -> None:
        stock_index = None if self.manifest_in_force() else home.read_index(self.path)
        index_bytes, manifest_bytes = home.serialise(index, data_files, run)
        write_whole(self.path / f"isoshard-manifest.{generation_of(staging_name)}.json", manifest_bytes)
        write_whole(self.path / METADATA, index_bytes)
        with contextlib.suppress(OSError):
            self._remove_data_files(data_file_sizes(stock_index) if stock_index else (), data_files)

    def discard(self, *ended: str) -> None:
        # What a failure leaves here, a later save removes.
        with contextlib.suppress(Exception):
            for name in {*ended, *filter(self._is_dead, stagings_among(names_in(self.path)))}:
                generation = generation_of(name)
                # Without its staging folder, the manifest of a first save that was killed would look like damage.
                if self.stamp() is None:
                    (self.path / f"isoshard-manifest.{generation}.json").unlink(missing_ok=True)
                own = [file for file in names_in(self.path) if file.split(".")[1:2] == [generation]]
                self._remove_data_files(own, self._files_listed(but_for=[]))
                with contextlib.suppress(FileNotFoundError):
                    self.path.fs.rm((self.path / name).key, recursive=True)
            self._remove_replaced()

    def remove(self, run: str) -> None:
        self._remove_checkpoint()
        self.sweep(run)

    def sweep(self, run: str) -> None:
        self.discard(*self.stagings_of(run))
        with contextlib.suppress(Exception):  # Most stores have no folders to remove.
            if not names_in(self.path) and self.path.fs.isdir(self.path.key):
                self.path.fs.rmdir(self.path.key)

    def _remove_replaced(self) -> None:
        """The order of these reads matters: a manifest whose save had ended, and is not in force, never will be."""
        manifests = home.manifests_among(names_in(self.path))
        stagings = stagings_among(names_in(self.path))
        under_way = {generation_of(name) for name in stagings if names_in(self.path / name)}
        ended = [name for name, generation in manifests.items() if generation not in under_way]
        replaced = [name for name in ended if not describes_metadata(self.path / name)]
        # With none in force, one of them may be the only word of a damaged checkpoint.
        if replaced and len(replaced) < len(manifests):
            needed = self._files_listed(but_for=replaced)
            for name in replaced:
                self._remove_data_files(files_listed_in(self.path / name), needed)
                (self.path / name).unlink(missing_ok=True)

    def _files_listed(self, but_for: list[str]) -> set[str]:
        manifests = home.manifests_among(names_in(self.path)).keys() - but_for
        return {file for name in manifests for file in files_listed_in(self.path / name)}

    def _is_dead(self, staging_name: str) -> bool:
        try:
            return time.time() - float((self.path / staging_name / LOCK).read_bytes()) > home.LONGEST_SAVE
        except FileNotFoundError:
            return False
