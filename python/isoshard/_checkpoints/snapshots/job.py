"""The job that this process is a rank of: which snapshots are its own, and when they go."""

import contextlib
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._torch.internals import job_store
from ..._wrap.parameters.stand_ins import stored_for
from ..._wrap.runtime.clearing import parameters_of
from ..._wrap.runtime.model import unit_holding
from ..storage.locations import Remote, locate, require_reachable
from . import progress
from .channel import Channel
from .hosts import Hosts
from .keeper import Keeper, Shared

_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".gin", ".py")
_MOST_BYTES_OF_SETTINGS = 1 << 20
_SECONDS_TO_FINISH_A_WRITE = 3  # When the script has failed.

_CANNOT_RESUME = (
    "isoshard: --snapshots cannot resume this script, since nothing tells it where the script's loop stands. Under "
    "Trainer, Lightning or torchtitan, add --reproducible. In a loop of your own, or on Accelerate, use "
    "isoshard.Checkpoints: call load_latest before the loop, and save after every step."
)
_OWN_RANKS = "isoshard: --snapshots cannot follow ranks that the script starts itself. Start them with torchrun."
_NO_JOINS = (
    "isoshard: this job survives a lost host, but torchrun will hang if one joins. Set "
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every host to allow that."
)


class Job:
    def __init__(
        self, folder: str, every: int | None, script: Path | str, arguments: Sequence[str], options: Any
    ) -> None:
        """`options` are those of `isoshard run` that decide what the script computes."""
        if isinstance(location := locate(folder), Remote):
            raise RuntimeError(f"isoshard: --snapshots is the URL {folder}. Give a folder of each host's own.")
        require_reachable(location)
        self._folder = location.absolute() / f"isoshard-{_name_of_job(script, arguments, options)}"
        self._every, self._process = every, os.getpid()
        self._settings = _digests_of_settings(arguments)
        self._channel: Channel | None = None
        self._shared: Shared | None = None
        self.keepers: list[Keeper] = []

    def connect(self, store: dist.Store | None, rank: int, ranks: int) -> Channel:
        if os.getpid() != self._process:
            raise RuntimeError(_OWN_RANKS)
        self._channel = self._channel or Channel(self._folder, store, rank, ranks)
        return self._channel

    def begin(self, output: str, is_trainers: bool) -> Keeper:
        place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        channel = self.connect(job_store() if dist.is_initialized() else None, *place)
        if (channel.rank, channel.count) != place:
            raise RuntimeError("isoshard: --snapshots needs the same ranks all through a script. Start them once.")
        if self._shared is None and channel.rank == 0 and _cannot_take_hosts():
            print(_NO_JOINS, file=sys.stderr, flush=True)
        self._shared = self._shared or Shared(Hosts(channel), self._every, self._facts)
        self.keepers.append(Keeper(self._shared, len(self.keepers), output, is_trainers))
        return self.keepers[-1]

    def end(self, has_succeeded: bool) -> None:
        """Raises if a rank was lost, even if the script has caught that, so that the job restarts."""
        # Lightning ends with status 0 on SIGTERM, which torchrun sends when a host joins.
        is_done = has_succeeded and not (self.keepers and self.keepers[-1].is_under_way)
        if self._shared is not None:
            self._shared.settle(None if has_succeeded else _SECONDS_TO_FINISH_A_WRITE)
        if self._channel is not None:
            try:
                if has_succeeded:
                    self._channel.finish()
            finally:
                self._channel.stop_watching()
        if self._shared is not None:
            self._shared.hosts.leave(removes_all=is_done)
        if is_done and (agents := progress.agents_folder()):
            for file in agents.glob(f"{self._folder.name}-*"):
                file.unlink(missing_ok=True)

    def _facts(self) -> dict[str, str]:
        """A file that has changed since the start is the script's output."""
        now = _digests_of_settings(list(self._settings))
        return {f"the hash of {name}": digest for name, digest in now.items() if digest == self._settings[name]}


_job: Job | None = None
_refuses = False


def current_job() -> Job | None:
    return _job


def current_keeper() -> Keeper | None:
    """That of the training which has begun last."""
    return _job.keepers[-1] if _job and _job.keepers else None


def begin(output: str, is_trainers: bool = True) -> Keeper | None:
    """Collective. For a training that saves to that folder. It gives `None` without --snapshots."""
    if _refuses:
        raise RuntimeError(_OWN_RANKS)
    return _job.begin(output, is_trainers) if _job else None


def connect(store: dist.Store, rank: int, ranks: int) -> None:
    """Collective. From now on a silent rank is noticed."""
    if _job is not None:
        _job.connect(store, rank, ranks)


def refuse_in_this_process() -> None:
    """For a child of the script."""
    global _refuses
    _refuses = True
    register_optimizer_step_pre_hook(_require_resumable)


@contextlib.contextmanager
def keeping(job: Job) -> Iterator[None]:
    """For all of the script."""
    global _job
    _job = job
    try:
        with register_optimizer_step_pre_hook(_require_resumable):
            yield
    except BaseException as error:
        job.end(isinstance(error, SystemExit) and not error.code)
        raise
    else:
        job.end(True)
    finally:
        _job = None


def _name_of_job(script: Path | str, arguments: Sequence[str], options: Any) -> str:
    source = hashlib.sha256(script.read_bytes()).hexdigest() if isinstance(script, Path) else None
    facts = [os.getuid(), os.getcwd(), _given_rendezvous(), str(script), source, arguments, options]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def _given_rendezvous() -> str:
    """With --standalone, torchrun draws an id at each launch. The same command must still be the same job."""
    name = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", name) and "PET_RDZV_ID" not in os.environ:
        return name if name in _torchruns_command() else "none"
    return name


def _cannot_take_hosts() -> bool:
    """With a shared store, the agents that are there never tell a new one its address."""
    is_shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_shared and re.search(r"--nnodes[=\0]\d+:", _torchruns_command()) is not None


def _torchruns_command() -> str:
    return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes())


def _digests_of_settings(arguments: Sequence[str]) -> dict[str, str]:
    digests = {}
    for name in (argument.rpartition("=")[2] for argument in arguments if argument.endswith(_SETTINGS)):
        with contextlib.suppress(OSError):
            if (file := Path(name).absolute()).is_file() and file.stat().st_size <= _MOST_BYTES_OF_SETTINGS:
                digests[str(file)] = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    return digests


def _require_resumable(optimizer: Optimizer, *_: object) -> None:
    """Torch takes a step at a rate of 0 to make an optimizer's state."""
    keeper = current_keeper()
    if (keeper and keeper.has_started) or not any(group.get("lr", 1) for group in optimizer.param_groups):
        return
    if any(unit_holding(stored_for(parameter)) for parameter in parameters_of(optimizer)):
        raise RuntimeError(_OWN_RANKS if _refuses else _CANNOT_RESUME)
