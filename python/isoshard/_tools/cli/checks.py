"""A line of `isoshard doctor`, and its checks of accelerators: which were tried, our kernels, and repeatability."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _C
from ..._wrap.runtime.engines import default_device_type
from ..._wrap.runtime.ranks import Ranks

# From best to worst.
Status = Literal["ok", "note", "untried", "unsupported", "wrong"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str = ""


def worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: get_args(Status).index(check.status))


# These environment variables change an accelerator's bits.
DEVICE_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
# Attention's backward splits longer sequences among blocks, which then add in any order.
_CUDA_TOKENS = 2048


def check_devices(ranks: Ranks, device: torch.device) -> list[Check]:
    """Collective. `device` is the one that this rank's other checks use."""
    checks = _find_untried(ranks, device)
    if device.type != "cpu":
        checks.append(worst(ranks.each(lambda: _check_kernels(device))))
        checks.append(worst(ranks.each(_check_switches)))
        checks.append(worst(ranks.each(lambda: _check_repeating(device))))
    return checks


def _find_untried(ranks: Ranks, device: torch.device) -> list[Check]:
    kind = default_device_type()
    present = [] if kind == "cpu" else [_identity(kind, index) for index in range(torch.accelerator.device_count())]
    everyone = ranks.each(lambda: (present, None if device.type == "cpu" else _identity(kind, device.index)))
    all_present = {identity for theirs, _ in everyone for identity in theirs}
    untried = all_present - {used for _, used in everyone}
    if not all_present:
        return []
    if not untried:
        return [Check("accelerators", "ok", f"{len(all_present)} of {len(all_present)} were tried.")]
    fix = "Use the device's own back end." if device.type == "cpu" else "Start a rank for each."
    return [Check("accelerators", "untried", f"{len(untried)} of {len(all_present)} were not tried. {fix}")]


def _identity(kind: str, index: int) -> str:
    """A launcher may show each rank its own GPU as number 0."""
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(index).uuid if kind == 'cuda' else index}"


def _check_kernels(device: torch.device) -> Check:
    if reason := _C.why_no_kernels(device):
        return Check(
            "isoshard's kernels", "unsupported", f"Not in use: {reason}. ATen gives the same bits more slowly."
        )
    return Check("isoshard's kernels", "ok", "Each gave ATen's bits.")


def _check_switches() -> Check:
    needs = []
    if not torch.are_deterministic_algorithms_enabled() or torch.is_deterministic_algorithms_warn_only_enabled():
        needs.append("call torch.use_deterministic_algorithms(True, warn_only=False)")
    if torch.backends.cudnn.benchmark:
        needs.append("leave torch.backends.cudnn.benchmark off")
    if needs:
        return Check("deterministic switches", "note", f"For equal bits, your script must {' and '.join(needs)}.")
    return Check("deterministic switches", "ok")


def _check_repeating(device: torch.device) -> Check:
    """Runs with the switch on, whatever this process has set."""
    name = "deterministic backward"
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=False)
    try:
        first, *others = (_gradient_through_attention(device) for _ in range(3))
    except RuntimeError as error:
        return Check(name, "wrong", str(error).splitlines()[0])
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
    if all(torch.equal(first, other) for other in others):
        return Check(name, "ok", "A lookup, a product and attention repeat their bits with the switch on.")
    return Check(name, "wrong", f"One backward gave different gradients on {device}, though the switch was on.")


def _gradient_through_attention(device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    table = torch.randn(64, 64, generator=generator, device="cpu").to(device, torch.bfloat16).requires_grad_()
    length = _CUDA_TOKENS if device.type == "cuda" else 64
    x = F.embedding(torch.randint(64, (1, 2, length), generator=generator, device="cpu").to(device), table)
    (F.scaled_dot_product_attention(x, x, x, is_causal=True) @ table).float().square().sum().backward()
    assert table.grad is not None
    return table.grad
