"""A Gloo group of the snapshots' own, over which any rank can read from another's folder.

Training never uses it, so a snapshot can go on in the background. Each rank has a thread that answers requests, and one
that asks the next rank whether it is still there.
"""

import contextlib
import itertools
import json
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _C
from ..._torch.internals import source_of
from ..._wrap.runtime.ranks import Ranks, start_task
from ..storage.locks import timeout_seconds

BLOCK = 8 << 20  # The most that one request asks for.

_REQUEST_TAG, _REQUEST_BYTES = 0, 256
_FOR_EVER = timedelta(days=3650)
# A host that is switched off closes no connection, and its peers would wait for the process group's timeout.
_LONGEST_SILENCE = timedelta(minutes=2)


def _as_tensor(buffer: Any) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _numbers(count: int, value: int = 0) -> Tensor:
    return torch.full((count,), value, dtype=torch.int64, device="cpu")


@contextlib.contextmanager
def _explaining_a_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"isoshard: a rank was lost, and the job must restart. Gloo says: {error}") from None


class Channel(Ranks):
    """`each` and `first` are for one thread at a time. Any thread may `read`."""

    def __init__(self, folder: Path, store: dist.Store | None, rank: int, count: int) -> None:
        """Collective."""
        super().__init__()
        self.rank, self.count, self.folder = rank, count, folder
        self.seconds_serving = 0.0  # On the processor.
        self._gloo: Any = None
        self._tags, self._asking = itertools.count(), threading.Lock()
        self._has_finished, self._is_closing = False, threading.Event()
        if store is not None and count > 1:
            patience = timedelta(seconds=timeout_seconds())
            try:
                self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("isoshard/snapshots", store), rank, count, patience)
            except RuntimeError as error:
                raise RuntimeError(
                    f"isoshard: --snapshots could not connect the ranks over Gloo ({error}). If all are running, set "
                    "GLOO_SOCKET_IFNAME to the network interface that joins the hosts."
                ) from error
            self._server, self._watch = start_task(self._serve), start_task(self._watch_next_rank)

    def read(self, rank: int, name: str, offset: int, buffer: memoryview) -> int:
        """Reads from the file of that name in the rank's folder, as `readinto` does."""
        count = self._ask(rank, ["read", name, offset, min(len(buffer), BLOCK)], buffer)
        if count < 0:
            raise FileNotFoundError(f"rank {rank} cannot read {name} in its snapshots")
        return count

    def finish(self) -> None:
        """Collective. Returns when every rank has called it, however long that takes, unless one is lost."""
        if self._gloo is None:
            return
        for rank in [0] if self.rank else range(1, self.count):
            self._has_finished = self.rank > 0
            for tries in itertools.count():
                if self._ask(rank, ["has finished"]):
                    break
                time.sleep(min(1, 0.005 * tries))
        self._has_finished = True
        self.stop_watching()
        self._watch.result()
        self.each(bool)
        # No thread may be left inside Gloo when Python shuts down.
        self._ask((self.rank + 1) % self.count, ["stop"])
        self._server.result()
        self.each(bool)

    def stop_watching(self) -> None:
        self._is_closing.set()

    def _ask(self, rank: int, request: list[Any], buffer: memoryview | None = None, *timeout: timedelta) -> int:
        with _explaining_a_loss():
            with self._asking:
                tag = 1 + next(self._tags) % (1 << 30)
                text = bytearray(json.dumps([tag, *request]).encode().ljust(_REQUEST_BYTES))
                self._gloo.send([_as_tensor(text)], rank, _REQUEST_TAG).wait(*timeout)
            self._gloo.recv([answer := _numbers(1)], rank, tag).wait(*timeout)
            if (count := int(answer)) > 0 and buffer is not None:
                self._gloo.recv([_as_tensor(buffer[:count])], rank, tag).wait()
        return count

    def _serve(self) -> None:
        text, block, kind = bytearray(_REQUEST_BYTES), memoryview(bytearray(BLOCK)), ""
        while kind != "stop":
            (work := self._gloo.recv_anysource([_as_tensor(text)], _REQUEST_TAG)).wait(_FOR_EVER)
            (tag, kind, *place), rank = json.loads(text), source_of(work)
            count = -1 if kind == "read" else int(self._has_finished)
            if kind == "read":
                name, offset, length = place
                with contextlib.suppress(OSError), (self.folder / name).open("rb") as stream:
                    stream.seek(offset)
                    count = stream.readinto(block[:length])
            self._gloo.send([_numbers(1, count)], rank, tag).wait()
            if kind == "read" and count > 0:
                self._gloo.send([_as_tensor(block[:count])], rank, tag).wait()
            self.seconds_serving = time.thread_time()

    def _watch_next_rank(self) -> None:
        """A closed connection ends this rank no sooner than silence does: training has the better error for it."""
        silence = _C.settings_from_environment()["timeout"] or _LONGEST_SILENCE
        seconds, rank, heard = silence.total_seconds(), (self.rank + 1) % self.count, time.monotonic()
        with contextlib.suppress(RuntimeError):
            while not self._is_closing.wait(min(2, seconds / 10)):
                self._ask(rank, ["has finished"], None, silence)
                heard = time.monotonic()
        if not self._is_closing.wait(heard + seconds - time.monotonic()):
            print(
                f"isoshard: rank {rank} has not answered for {seconds:g} s, so rank {self.rank} ends, and the job can "
                "restart. If that rank is only busy, raise ISOSHARD_TIMEOUT.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)

    def _share(self, value: Any) -> list[Any]:
        if self._gloo is None:
            return [value]
        own = pickle.dumps(value)
        lengths = self._all_gather(_numbers(1, len(own)))
        padded = self._all_gather(_as_tensor(bytearray(own.ljust(max(map(int, lengths))))))
        return [pickle.loads(each.numpy().tobytes()) for each in padded]

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(own) for _ in range(self.count)]
        with _explaining_a_loss():
            self._gloo.allgather([gathered], [own]).wait()
        return gathered
