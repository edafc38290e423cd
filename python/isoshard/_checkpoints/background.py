"""Lets a save end on a thread of its own, which uses the storage and nothing else."""

import os
import sys
from collections.abc import Callable

from .. import _C
from .._torch.internals import before_threads_end
from .._wrap.runtime.ranks import Ranks, Task
from .saving import Save

_unfinished: list["BackgroundSave"] = []


class BackgroundSave:
    def __init__(self, save: Save, ranks: Ranks, after_commit: Callable[[], None]) -> None:
        """`save` has begun. `after_commit` runs on rank 0."""

        def write_and_commit() -> None:
            save.write()
            if ranks.rank == 0:
                save.commit()
                save.discard()
                after_commit()

        self._save, self._ranks, self._process = save, ranks, os.getpid()
        self._task = Task(write_and_commit)
        _unfinished.append(self)

    @property
    def has_failed(self) -> bool:
        """On this rank."""
        return self._task.failure is not None

    def finish(self) -> None:
        """Collective, unless the process group is gone."""
        ranks = Ranks() if self._ranks.have_parted else self._ranks
        try:
            with self._save.explaining():
                ranks.wait_for(self._task)
        except RuntimeError:
            self._save.is_abandoned.set()
            self._task.wait()
            _unfinished.remove(self)
            self._save.discard()
            raise
        _unfinished.remove(self)

    def finish_alone(self) -> None:
        if self._process == os.getpid():
            try:
                with self._save.explaining():
                    Ranks().wait_for(self._task)
            except RuntimeError as error:
                print(error, file=sys.stderr, flush=True)
                self._save.discard()
                _C.fail_at_exit()


@before_threads_end
def _finish_at_exit() -> None:
    """The other ranks may be gone, so each reports its own failure. Rank 0's covers them all."""
    for save in _unfinished:
        save.finish_alone()
