"""`parity`: runs one model in several set-ups, and holds each to what rounding is measured to do to that model."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _C
from ..._torch.pytrees import cast_floats
from ..._wrap.runtime.engines import is_launched
from .capture import parameters_of, run_of, weight_of, whole
from .comparing import diagnose
from .page import html_of, write_page
from .report import Report
from .runs import ParameterFacts, Run
from .set_ups import SetUp, device_type_of, healthy_twin, named_set_ups

_REFERENCE = "fp64"


@dataclass(frozen=True)
class Parity:
    reports: dict[str, Report]  # Each set-up against the fp64 reference.

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.reports.values())

    def as_json(self) -> dict[str, Any]:
        return {name: report.as_json() for name, report in self.reports.items()}

    def write_html(self, path: str | os.PathLike[str]) -> None:
        write_page(Path(path), html_of(self.reports.values()))

    def __str__(self) -> str:
        return "\n\n\n".join(report.text(rows=8) for report in self.reports.values())


def parity(
    build_model: Callable[[], nn.Module],
    loss_fn: Callable[[nn.Module, Any], Tensor],
    batches: Iterable[Any],
    *,
    setups: Sequence[str] | Mapping[str, SetUp | Callable[[nn.Module], nn.Module]] = ("ddp", "fsdp2", "isoshard"),
    dtype: torch.dtype = torch.bfloat16,
    samples: int = 4,
    seed: int = 0,
) -> Parity:
    """Compares each set-up's gradients with those of the model in fp64. Under torchrun, call it on every rank.

    `build_model` makes the unwrapped model, and `loss_fn(model, batch)` runs it. Every rank passes all the batches,
    and takes its share. The expected range comes from `samples` healthy runs in `dtype`.
    """
    chosen = _choose(setups, dtype)
    if samples < 2:
        raise ValueError(f"isoshard: samples is {samples}, and a range needs at least 2.")
    with _process_group(), torch.random.fork_rng(), torch.enable_grad():
        job = _Job(build_model, loss_fn, list(batches), dtype, seed)
        reference = job.run_plain(_REFERENCE, job.build().double(), autocast=False)
        styles = dict.fromkeys(set_up.autocast for set_up in chosen.values())
        healthy = {autocast: job.measure_rounding(reference, autocast, samples) for autocast in styles}
        reports = {}
        for name, set_up in chosen.items():
            run = job.run(name, set_up.wrap(job.build()), set_up.autocast)
            reports[name] = Report.of(diagnose(reference, run, dtype, healthy[set_up.autocast]), [_REFERENCE, name])
    return Parity(reports)


def assert_parity(
    build_model: Callable[[], nn.Module],
    loss_fn: Callable[[nn.Module, Any], Tensor],
    batches: Iterable[Any],
    **options: Any,
) -> Parity:
    """`parity` for a test suite: raises `AssertionError`, with the report of each set-up that has a finding."""
    result = parity(build_model, loss_fn, batches, **options)
    if not result.ok:
        raise AssertionError(str(Parity({name: report for name, report in result.reports.items() if not report.ok})))
    return result


def _choose(setups: Sequence[str] | Mapping[str, Any], dtype: torch.dtype) -> dict[str, SetUp]:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"isoshard: dtype is {dtype!r}. Use torch.bfloat16, torch.float16 or torch.float32.")
    if isinstance(setups, Mapping) and setups:
        return {name: given if isinstance(given, SetUp) else SetUp(given) for name, given in setups.items()}
    known = named_set_ups(dtype)
    names = [name for name in ([setups] if isinstance(setups, str) else setups) if name != _REFERENCE]
    if not names or any(name not in known for name in names):
        raise ValueError(
            f"isoshard: setups is {setups!r}. Name some of {list(known)}, or give a dict of wrapping functions."
        )
    return {name: known[name] for name in names}


@contextmanager
def _process_group() -> Iterator[None]:
    """Stock DDP and FSDP2 need one even for one rank."""
    if not dist.is_initialized() and is_launched():
        dist.init_process_group()
    is_ours = not dist.is_initialized()
    if is_ours:
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        if is_ours:
            dist.destroy_process_group()


@dataclass
class _Job:
    build_model: Callable[[], nn.Module]
    loss_fn: Callable[[nn.Module, Any], Tensor]
    batches: list[Any]
    dtype: torch.dtype
    seed: int

    def __post_init__(self) -> None:
        if not self.batches or len(self.batches) % dist.get_world_size():
            raise ValueError(
                f"isoshard: parity has {len(self.batches)} batches for {dist.get_world_size()} ranks. Pass the same "
                "list on every rank, with as many batches for each."
            )

    def build(self) -> nn.Module:
        torch.manual_seed(self.seed)
        model = self.build_model()
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("isoshard: build_model made a model with nothing to train, so it has no gradients.")
        return model

    def run(self, name: str, model: nn.Module, autocast: bool) -> Run:
        if not isinstance(model, nn.Module):
            raise TypeError(f"isoshard: the set-up '{name}' returned {model!r}. Return the wrapped model.")
        for index in range(dist.get_rank(), len(self.batches), dist.get_world_size()):
            batch = cast_floats(torch.float64 if name == _REFERENCE else None, self.batches[index])
            torch.manual_seed(self.seed + 1 + index)
            with torch.autocast(device_type_of(model), self.dtype, autocast and self.dtype != torch.float32):
                loss = self.loss_fn(model, batch)
            loss.backward()
        run = Run(name, {}, ranks=dist.get_world_size(), layers=run_of(model).layers)
        for parameter in parameters_of(model, self.dtype):
            weight, gradient = weight_of(parameter), parameter.stored.grad
            hashes = {} if weight is None else _C.weight_hashes(weight)
            run.parameters[parameter.names[0]] = ParameterFacts(parameter.layer, parameter.stored.dtype, None, hashes)
            run.keep(parameter.names[0], None if gradient is None else whole(gradient))
        return run

    def run_plain(self, name: str, model: nn.Module, autocast: bool) -> Run:
        """The mean over ranks is taken here, in fp64."""
        run = self.run(name, model, autocast)
        for parameter in parameters_of(model, None):
            stored, gradient = parameter.stored, run.tensors[parameter.names[0]]()
            wide = torch.promote_types(stored.dtype, torch.float64)
            total = torch.zeros_like(stored, dtype=wide) if gradient is None else gradient.to(wide)
            users = torch.tensor(float(gradient is not None), device=stored.device)
            dist.all_reduce(users)
            if users:
                dist.all_reduce(total := total.contiguous())
            run.keep(parameter.names[0], total / dist.get_world_size() if users else None)
        return run

    def measure_rounding(self, reference: Run, autocast: bool, samples: int) -> dict[str, list[float]]:
        errors = defaultdict(list)
        for sample in range(samples):
            jitter = torch.Generator().manual_seed(self.seed + sample) if sample else None
            run = self.run_plain("", healthy_twin(self.build(), self.dtype, autocast, jitter), autocast)
            for name, read in reference.tensors.items():
                if (exact := read()) is not None and (rounded := run.tensors[name]()) is not None:
                    errors[name].append(_C.relative_error(exact, rounded))
        return errors
