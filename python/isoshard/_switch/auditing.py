"""`audit`."""

import os
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .. import _C
from .._torch.internals import is_batch_norm, local_of
from .._training import sampler, seeds
from .._training.muon import Muon
from .._wrap.api.controls import stock_fsdp_modules
from .._wrap.parameters.stand_ins import stored_for
from .._wrap.runtime.model import named_units, unit_holding
from .._wrap.runtime.reduction_tree import fan_in_of
from .._wrap.runtime.unit import Unit
from .clock import running_clock
from .findings import Finding
from .trials import Trial

_SWITCH_ON = "Call isoshard.reproducible() before building the model."
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def audit(model: nn.Module, optimizer: Optimizer | None = None) -> list[Finding]:
    """Why this run's bits would depend on the number of ranks, errors first. It changes nothing, and is not collective.

    In reproducible mode it also has what the run has shown so far, such as its sampler.
    """
    clock, findings = running_clock(), [*in_model(model), *in_process(list(named_units(model)))]
    if optimizer is not None:
        findings += in_optimizer(optimizer)
    if clock is not None:
        findings += clock.findings.standing
        findings = [finding for finding in findings if not clock.findings.allows(finding.allow)]
    return sorted(dict.fromkeys(findings), key=lambda finding: not finding.is_error)


def in_model(model: nn.Module) -> list[Finding]:
    units = list(named_units(model))
    return [*_in_wrapping(model, units), *_in_sums(units), *_in_modules(model)]


def _some(names: list[str]) -> str:
    return f"'{names[0]}'" + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _in_wrapping(model: nn.Module, units: list[Unit]) -> Iterator[Finding]:
    if stock_fsdp_modules(model):
        yield Finding("stock FSDP2 sums gradients in an order that depends on the ranks", "Use isoshard.fully_shard.")
    elif not units and any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        yield Finding("DDP sums gradients in an order that depends on the ranks", "Use isoshard.replicate.")
    elif not units:
        yield Finding("the model is not wrapped", "Wrap it with isoshard.fully_shard or isoshard.replicate.")
    elif loose := [n for n, p in model.named_parameters() if p.requires_grad and unit_holding(stored_for(p)) is None]:
        yield Finding(
            f"{_some(loose)} is trained and is in no unit, so each rank keeps its own gradient",
            "Wrap the module that has it, and take it out of ignored_params.",
        )


def _in_sums(units: list[Unit]) -> Iterator[Finding]:
    is_on = running_clock() is not None
    for unit in units:
        behaviour, trained = unit.core.behaviour(), [e.stored for e in unit.entries if e.stored.requires_grad]
        if not trained:
            continue
        if is_on and not unit.core.is_reproducible:
            yield Finding("the model was wrapped before reproducible mode began", _SWITCH_ON)
        is_on_tree = unit.core.is_reproducible or bool(fan_in_of(unit))
        casts = unit.cast_parameters()
        if behaviour.divide_factor is None:
            # Under the switch, a backward shows whether a loss scaler makes fp16 exact.
            is_fp16 = not is_on and any(casts.get(p, p.dtype) == torch.float16 for p in trained)
            yield _on_the_mean(is_on_tree, is_fp16, unit.engine.ranks if is_on else 1)
        elif behaviour.divide_factor != 1 and not is_on_tree:
            yield Finding("each backward's sum is divided by the gradient divide factor", _SWITCH_ON)
        if is_on_tree:
            pass
        elif any((p.grad_dtype or p.dtype).itemsize < 4 for p in trained):
            yield Finding("gradients are kept in 16 bits, and their sum is rounded after each backward", _SWITCH_ON)
        elif unit.policy.reduce_dtype is not None and unit.policy.reduce_dtype.itemsize < 4:
            yield Finding("reduce_dtype rounds the sum after each backward", f"Leave it unset. Or: {_SWITCH_ON}")
        if not unit.core.is_reproducible and not (behaviour.sync_gradients and behaviour.sync_replicas):
            yield Finding("with synchronisation off, each rank adds up its own micro-batches first", _SWITCH_ON)


def _on_the_mean(is_on_tree: bool, is_fp16: bool, ranks: int) -> Finding:
    use_sums = "call isoshard.set_gradient_reduce_sum(model), and use StepLoss."
    if not is_on_tree:
        return Finding("gradients are a mean over ranks, taken in each backward", f"{_SWITCH_ON} Or {use_sums}")
    if is_fp16:
        cause = "gradients are a mean over ranks, and in fp16 dividing the loss by the accumulation count is not exact"
        return Finding(cause, f"Use bf16, or {use_sums}")
    if ranks & (ranks - 1):
        cause = f"gradients are a mean over {ranks} ranks, and dividing by that number rounds"
        fix = "Use a power of two of ranks. Or in a loop of your own, use isoshard.micro_batches, which sums them."
        return Finding(cause, fix, allow="mean")
    cause = (
        "gradients are a mean over ranks, so a loss that is divided by the accumulation count is exact only between "
        "rank counts whose ratio is a power of two"
    )
    return Finding(cause, f"For other counts, {use_sums}", is_error=False)


def _in_modules(model: nn.Module) -> Iterator[Finding]:
    kinds = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            fix = "Do not convert to SyncBatchNorm: in reproducible mode, plain batch norm is exact."
            kinds["shares statistics between the micro-batches that run at once", fix].append(name)
        elif is_batch_norm(module) and module.training and module.track_running_stats and running_clock() is None:
            fix = f"{_SWITCH_ON} Or put it in eval mode, or use LayerNorm or GroupNorm."
            kinds["keeps running statistics of this rank's own micro-batches", fix].append(name)
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            kinds["has max_norm, so each micro-batch changes the table for the next", "Leave max_norm unset."].append(
                name
            )
        elif module.training and _drops_out(module) and running_clock() is None and not sampler.has_dealt_steps():
            kinds["draws its dropout masks from this rank's generator", f"{_SWITCH_ON} Or use step.run."].append(name)
    return (Finding(f"{_some(names)} {cause}", fix) for (cause, fix), names in kinds.items())


def _drops_out(module: nn.Module) -> bool:
    rates: list[object] = [module.p] if isinstance(module, _DROPOUTS) else []
    rates += [vars(module).get(name) for name in ("dropout", "attention_dropout", "drop_prob")]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def in_process(units: list[Unit]) -> Iterator[Finding]:
    if _C.settings_from_environment()["native_reduction"]:
        yield Finding("ISOSHARD_REDUCTION is native, so the back end adds in its own order", "Unset it.")
    if any(unit.placing.mesh.device_type != "cpu" for unit in units):
        if not torch.are_deterministic_algorithms_enabled() or torch.is_deterministic_algorithms_warn_only_enabled():
            yield Finding("operators need not be deterministic", "Call torch.use_deterministic_algorithms(True).")
        if torch.backends.cudnn.benchmark:
            yield Finding("cuDNN chooses its algorithms by timing them", "Set torch.backends.cudnn.benchmark = False.")
    elif running_clock() is None and torch.get_num_threads() > 1 and "OMP_NUM_THREADS" not in os.environ:
        cause = f"this rank has {torch.get_num_threads()} threads, and torchrun gives each of several ranks one"
        yield Finding(cause, f"Set OMP_NUM_THREADS. Or: {_SWITCH_ON}")


def in_optimizer(optimizer: Optimizer) -> Iterator[Finding]:
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate and Lightning wrap it.
        optimizer = inner
    name = type(optimizer).__name__
    for group in [] if _is_ours(optimizer) else optimizer.param_groups:
        shards = [(p, s) for p in group["params"] if isinstance(s := stored_for(p), DTensor) and s.requires_grad]
        for (dtype, device), parameter in {(s.dtype, local_of(s).device): p for p, s in shards}.items():
            try:
                whole, cut = (_try_out(optimizer, parameter, dtype, device, pieces) for pieces in (1, 16))
            except Exception as error:
                cause = f"{name} could not be tried on a small matrix ({str(error).partition(chr(10))[0]})"
                yield Finding(cause, "Make sure that it updates each element by itself.", is_error=False)
                continue
            if not all(map(torch.equal, whole, cut)):
                fix = "Use isoshard.Muon." if "Muon" in name else "Use isoshard.AdamW, or wrap with isoshard.replicate."
                yield Finding(f"{name} gives other bits when a parameter is cut into shards", fix)


def _is_ours(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, Muon) or (isinstance(optimizer, torch.optim.Muon) and running_clock() is not None)


def _try_out(
    optimizer: Optimizer, shard: Tensor, dtype: torch.dtype, device: torch.device, pieces: int
) -> list[Tensor]:
    """A matrix after each of a few steps by a copy of the optimizer, which gets it in pieces of an odd size."""
    generator = torch.Generator().manual_seed(0)
    values, *gradients = torch.randn(4, 48, 87, generator=generator, device="cpu").to(device, dtype)
    parameters = [nn.Parameter(piece * 1e-3) for piece in values.chunk(pieces)]
    trial, results = Trial(optimizer, shard, parameters, _is_ours), []
    with seeds.seeded(0):
        for gradient in gradients:
            for parameter, piece in zip(parameters, gradient.chunk(pieces), strict=True):
                parameter.grad = piece.clone()
            trial.step()
            results.append(torch.cat([parameter.detach() for parameter in parameters]))
    return results
