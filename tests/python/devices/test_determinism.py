"""Deterministic mode refuses the same operators on the simulator as on CUDA. A GPU checks this table."""

import pytest
import torch
import torch.nn.functional as F

import simulator

pytestmark = pytest.mark.devices(simulator.DEVICE, "cuda")


def values(*shape):
    return torch.rand(shape, requires_grad=True)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.long)


REFUSED = {
    "a mean over transposed logits": lambda: F.cross_entropy(values(2, 3, 5).mT, zeros(2, 3)),
    "adaptive average pooling": lambda: F.adaptive_avg_pool2d(values(1, 1, 5, 5), 2),
    "adaptive average pooling in 3d": lambda: F.adaptive_avg_pool3d(values(1, 1, 5, 5, 5), 2),
    "adaptive max pooling": lambda: F.adaptive_max_pool2d(values(1, 1, 5, 5), 2),
    "average pooling in 3d": lambda: F.avg_pool3d(values(1, 1, 4, 4, 4), 2),
    "fractional max pooling": lambda: F.fractional_max_pool2d(values(1, 1, 5, 5), 2, 2),
    "unpooling": lambda: F.max_unpool2d(values(1, 1, 1, 1), zeros(1, 1, 1, 1), 2),
    "grid sampling": lambda: F.grid_sample(values(1, 1, 3, 3), values(1, 2, 2, 2), align_corners=False),
    "reflection padding": lambda: F.pad(values(1, 1, 4), (1, 1), "reflect"),
    "linear interpolation": lambda: F.interpolate(values(1, 1, 4), 7, mode="linear"),
    "a histogram": lambda: torch.rand(5).histc(),
    "weighted counts": lambda: zeros(5).bincount(torch.rand(5)),
    "an accumulating put": lambda: torch.rand(5).put_(zeros(2), torch.rand(2), accumulate=True),
    "a scattered product": lambda: torch.rand(5).scatter_reduce(0, zeros(2), torch.rand(2), "prod"),
}
ALLOWED = {
    "each token's loss from transposed logits": lambda: F.cross_entropy(
        values(2, 3, 5).mT, zeros(2, 3), reduction="none"
    ),
    "a mean over flat logits": lambda: F.cross_entropy(values(6, 5), zeros(6)),
    "an embedding": lambda: F.embedding(zeros(4), values(3, 2)),
    "counts": lambda: zeros(5).bincount(),
}


def is_refused(operation):
    try:
        if (result := operation()).requires_grad:
            result.sum().backward()
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        return True
    return False


@pytest.mark.ranks(1)
def test_operators_that_add_in_any_order_are_refused():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        refused = {name for name, operation in (REFUSED | ALLOWED).items() if is_refused(operation)}
    finally:
        torch.use_deterministic_algorithms(before)
    assert refused == set(REFUSED), refused ^ set(REFUSED)
