"""`isoshard doctor`: checks the installation, then sends known values through the back end and through isoshard."""

import functools
import json
import multiprocessing
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _C, __version__
from ..._torch.internals import carries, local_of, premultiplied_sum
from ..._wrap.api.controls import set_gradient_reduce_sum
from ..._wrap.api.wrap import fully_shard
from ..._wrap.precision.policies import MixedPrecisionPolicy
from ..._wrap.runtime.engines import default_device_type, default_mesh, device_of
from ..._wrap.runtime.ranks import Ranks
from .checks import DEVICE_VARIABLES, Check, check_devices, worst

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TIMEOUT = timedelta(seconds=60)
_ROOM = 1 << 20  # Bytes, for the local ranks' store and report.
_ROWS = 8  # For each rank.
_PREMULSUM_FIX = (
    " FSDP2 uses it after set_gradient_divide_factor: call isoshard.set_gradient_reduce_sum(model) in its place."
)


def examine(backend: str | None) -> tuple[list[Check], bool]:
    """The checks, the same on every rank, and whether this rank should show them."""
    if dist.is_initialized():
        return _examine_group(), dist.get_rank() == 0
    if backend is not None and backend not in dist.Backend.backend_list:
        raise RuntimeError(f"there is no back end {backend!r}. Use one of {', '.join(dist.Backend.backend_list[1:])}.")
    if "RANK" not in os.environ:
        return _examine_local_ranks(backend), True
    with _joined(backend, int(os.environ.get("LOCAL_RANK", 0))):
        return examine(backend)


@contextmanager
def _joined(backend: str | None, local_rank: int, **where: Any) -> Iterator[None]:
    if default_device_type() != "cpu":
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    dist.init_process_group(backend, timeout=_TIMEOUT, **where)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _examine_local_ranks(backend: str | None) -> list[Check]:
    """One for each accelerator. On the CPU it starts two, since one rank sends nothing."""
    count = 2 if default_device_type() == "cpu" or backend == "gloo" else torch.accelerator.device_count()
    with tempfile.TemporaryDirectory() as folder:
        # The ranks would report a full disk as a fault of the back end.
        Path(folder, "room").write_bytes(bytes(_ROOM))
        Path(folder, "room").unlink()
        context = multiprocessing.get_context("spawn")
        ranks = [context.Process(target=_local_rank, args=(backend, rank, count, folder)) for rank in range(count)]
        for process in ranks:
            process.start()
        wait([process.sentinel for process in ranks], 5 * _TIMEOUT.seconds)
        for process in ranks:
            process.join(5)
            process.kill()
        if not (result := Path(folder, "checks")).exists():
            return [Check("local ranks", "wrong", "They did not finish. Their errors are above.")]
        return [Check(**check) for check in json.loads(result.read_text())]


def _local_rank(backend: str | None, rank: int, count: int, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with _joined(backend, rank, init_method=Path(folder, "store").as_uri(), rank=rank, world_size=count):
        checks = _examine_group()
        if rank == 0:
            Path(folder, "checks").write_text(json.dumps(list(map(asdict, checks))))


def _examine_group() -> list[Check]:
    # The group under test may be what is broken, so the results travel over one of their own.
    trusted = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_TIMEOUT))
    ranks = Ranks(trusted)
    accelerator = default_device_type()
    is_served = dist.get_backend() != "gloo" and carries(cast(dist.ProcessGroup, dist.group.WORLD), accelerator)
    device = device_of(default_mesh(accelerator if is_served else "cpu"))
    checks = _check_installation(ranks, device) + check_devices(ranks, device)
    probes: dict[str, Callable[[], str]] = {}
    for label, dtype in _DTYPES.items():
        for operation in ("SUM", "AVG", "PreMulSum"):
            probes[f"{operation} in {label}"] = functools.partial(_reduce, operation, dtype, device)
        for transport in ("shm", "c10d"):
            probes[f"isoshard over {transport} in {label}"] = functools.partial(_train, transport, dtype, device)
    for name, probe in probes.items():
        check = worst(ranks.each(functools.partial(_attempt, name, probe)))
        is_moot = check.status == "ok" and ranks.count == 1
        checks.append(Check(name, "untried", "Right on one rank, which sends nothing.") if is_moot else check)
    dist.destroy_process_group(trusted)
    return checks


def _check_installation(ranks: Ranks, device: torch.device) -> list[Check]:
    # A build that may not fit this torch is refused at import.
    facts = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "isoshard": f"{__version__}, built for torch {Path(_C.__file__).parent.name}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch's CPU kernels": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
    } | {name: os.environ.get(name, "not set") for name in DEVICE_VARIABLES if device.type != "cpu"}
    everyone = ranks.each(lambda: facts)
    # `get_backend` says "undefined" of a group that was left to choose its own.
    back_end = dict(pair.split(":") for pair in dist.get_backend_config().split(","))[device.type]
    checks = [Check("back end", "ok", f"{back_end} on {ranks.count} rank{'s' * (ranks.count > 1)}")]
    for name, first in everyone[0].items():
        odd = next((rank for rank, theirs in enumerate(everyone) if theirs[name] != first), None)
        if odd is not None:
            detail = f"{first} on rank 0 and {everyone[odd][name]} on rank {odd}. Equal bits need the same on all."
            checks.append(Check(name, "wrong", detail))
        else:
            checks.append(Check(name, "ok", first))
    return checks


def _attempt(name: str, probe: Callable[[], str]) -> Check:
    try:
        fault = probe()
    except (RuntimeError, ValueError, TypeError) as error:
        reason = (str(error) or repr(error)).splitlines()[0].removeprefix("isoshard: ")
        is_refusal = "needs CPU ranks on one host" in reason if name.startswith("isoshard") else "SUM" not in name
        return Check(name, "unsupported" if is_refusal else "wrong", reason)
    return Check(name, "wrong", fault + (_PREMULSUM_FIX if "PreMulSum" in name else "")) if fault else Check(name, "ok")


def _known_values(rank: int, device: torch.device) -> Tensor:
    """Few ranks give anything, so that every partial sum is exact in bf16."""
    return (torch.arange(_ROWS * dist.get_world_size(), device=device) % 3 + 1.0) * (rank + 1 if rank < 8 else 0)


def _known_sum(device: torch.device) -> Tensor:
    return torch.stack([_known_values(rank, device) for rank in range(min(8, dist.get_world_size()))]).sum(0)


def _fault_in(what: str, actual: Tensor, expected: Tensor, roundings: int = 0) -> str:
    limit = roundings * torch.finfo(actual.dtype).eps * expected.abs()
    if actual.shape == expected.shape and bool(((actual.float() - expected).abs() <= limit).all()):
        return ""
    shown = actual[:3].tolist() if actual.any() else "zeros"
    return f"On rank {dist.get_rank()}, {what} gave {shown} for {expected[:3].tolist()}."


def _reduce(operation: str, dtype: torch.dtype, device: torch.device) -> str:
    rank, count = dist.get_rank(), dist.get_world_size()
    op = premultiplied_sum(0.5) if operation == "PreMulSum" else getattr(dist.ReduceOp, operation)
    expected = _known_sum(device) / {"SUM": 1, "AVG": count, "PreMulSum": 2}[operation]
    roundings = 8 if operation == "AVG" else 0  # A back end may divide each term.
    values, piece = _known_values(rank, device).to(dtype), torch.empty(_ROWS, dtype=dtype, device=device)
    dist.reduce_scatter(piece, list(values.clone().chunk(count)), op)
    dist.all_reduce(values, op)
    return _fault_in("reduce-scatter", piece, expected.chunk(count)[rank], roundings) or _fault_in(
        "all-reduce", values, expected, roundings
    )


def _train(transport: str, dtype: torch.dtype, device: torch.device) -> str:
    """A gather, a cast and an exchange: the gradient of this layer is what its output was multiplied by."""
    values = _known_values(dist.get_rank(), device)
    layer = nn.Linear(1, len(values), bias=False, device=device)
    layer.weight.data = _known_values(0, device)[:, None]
    with mock.patch.dict(os.environ, ISOSHARD_TRANSPORT=transport, ISOSHARD_TIMEOUT=str(_TIMEOUT.seconds)):
        fully_shard(layer, mesh=default_mesh(device.type), mp_policy=MixedPrecisionPolicy(dtype))
    set_gradient_reduce_sum(layer)
    output = layer(torch.ones(1, device=device))
    output.backward(values.to(dtype))
    assert layer.weight.grad is not None
    mine = _known_sum(device).narrow(0, *_C.owned_rows(len(values), dist.get_rank(), dist.get_world_size()))
    return _fault_in("a gather", output.detach(), _known_values(0, device)) or _fault_in(
        "an exchange", local_of(layer.weight.grad).flatten(), mine
    )
