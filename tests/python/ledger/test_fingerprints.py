"""The ledger's fingerprint is its formula, however a tensor is cut."""

import itertools
import random

import numpy as np
import pytest
import torch

from checks import device
from isoshard import _C


def by_the_formula(tensor):
    """As docs/ledger.md gives it."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    tensor = tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
    words = tensor.flatten().numpy()
    words = words.astype(np.int32) if words.itemsize < 4 else words
    x = words.view(np.uint32)
    x = x ^ np.arange(len(x), dtype=np.uint32) * np.uint32(0x9E3779B1)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 15) * np.uint32(0xC2B2AE35)
    return int((x ^ x >> 16).sum(dtype=np.uint32))


@pytest.mark.devices("cpu", "simulated", "cuda")
@pytest.mark.ranks(1)
def test_the_parts_of_any_cut_add_up_to_the_formula():
    draw = random.Random(0)
    dtypes = [
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.int64,
        torch.int16,
        torch.bool,
        torch.complex64,
    ]
    for dtype, case in itertools.product(dtypes, range(12)):
        shape = [draw.randint(1, 7) for _ in range(draw.randint(0, 4))] if case else [129, 131]
        whole = torch.randn(shape, device="cpu", dtype=dtype if dtype.is_complex else None).mul(99).to(dtype)
        edges = [sorted({0, size, draw.randint(0, size)}) for size in shape]
        boxes = list(itertools.product(*map(itertools.pairwise, edges)))
        there = whole.to(device())
        parts = [there[tuple(slice(*ends) for ends in box)] for box in boxes]
        found = _C.additive_fingerprints(parts, [([a for a, _ in box], shape) for box in boxes], there.device)
        assert sum(found.tolist()) % 2**32 == by_the_formula(whole), (dtype, boxes)
