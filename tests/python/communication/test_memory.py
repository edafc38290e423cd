"""Counts the bytes that a rank holds, from tensors and from the kernel, not from the engine's own figures."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import isoshard
from checks import rank, ranks, wrap

WIDTH, LAYERS = 384, 12
UNIT_BYTES = WIDTH * WIDTH * 4


# Units of this width are too large to share a round.
LARGE = 1040


def build(width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))


def bytes_in(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def shared_memory_files():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return {link.stat().st_ino: link.stat().st_blocks * 512 for link in links if "memfd:isoshard" in os.readlink(link)}


@pytest.mark.ranks(2, 3, 4)
def test_a_rank_holds_its_share_of_parameters_gradients_and_optimizer_state():
    model = build()
    optimizer = torch.optim.AdamW(wrap(model, units=list(model)).parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    held = [
        t for p in model.parameters() for t in (p, p.grad, *(optimizer.state[p][k] for k in ("exp_avg", "exp_avg_sq")))
    ]
    assert bytes_in(tensor.to_local() for tensor in held) == 4 * LAYERS * UNIT_BYTES // ranks()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("frozen", [False, True])
def test_only_the_running_unit_is_gathered(frozen):
    model = build().requires_grad_(not frozen)
    wrap(model, dtype=None, units=list(model))
    gathered, readings = {}, []

    def gathered_bytes():
        return sum(storage.nbytes() for storage in gathered.values())

    def watch(layer, inputs):
        gathered[layer] = layer.weight.untyped_storage()  # Once released, the weight itself stands for its shard.
        readings.append(gathered_bytes())
        inputs[0].register_hook(lambda _: readings.append(gathered_bytes()))

    for layer in model:
        layer.register_forward_pre_hook(watch)
    model(torch.ones(1, WIDTH, requires_grad=True)).sum().backward()
    assert len(readings) == 2 * LAYERS and max(readings) == UNIT_BYTES
    assert gathered_bytes() == 0


@pytest.mark.devices("cpu")
@pytest.mark.ranks(3, transports=["shm"])
@pytest.mark.parametrize(("width", "units"), [(LARGE, 1), (WIDTH, 8)])
def test_the_host_holds_a_few_units_in_shared_memory_however_long_it_runs(width, units):
    earlier = shared_memory_files()
    model = build(width)
    wrap(model, dtype=None, units=list(model))
    sizes = []
    for _ in range(6):
        model(torch.ones(1, width)).sum().backward()
        sizes += [size for file, size in shared_memory_files().items() if file not in earlier]
    # The units of one round, their gradients that other ranks own, and the mailboxes.
    assert len(sizes) == 6 and sizes[1] == sizes[-1] <= (1 + ranks() - 1) * units * width * width * 4 + 100_000, sizes


@pytest.mark.ranks(2)
def test_reading_a_released_copy_raises():
    model, kept = build(), []
    wrap(model, units=list(model))
    model[3].register_forward_pre_hook(lambda layer, _: kept.append(layer.weight.detach()[rank()]))
    model(torch.ones(1, WIDTH))
    with pytest.raises(RuntimeError, match="'weight' of unit '3' was used after its gathered copy was released"):
        kept[0].sum()


@pytest.mark.ranks(2, transports=["c10d"])
def test_the_next_unit_is_prefetched_in_forward_and_backward():
    model, started = build(LARGE), []
    wrap(model, units=list(model))
    model(torch.ones(1, LARGE)).sum().backward()
    before = isoshard.stats(model).gathers

    def watch(layer, inputs):
        started.append(isoshard.stats(model).gathers - before)
        inputs[0].register_hook(lambda _: started.append(isoshard.stats(model).gathers - before))

    model[3].register_forward_pre_hook(watch)
    model(torch.ones(1, LARGE)).sum().backward()
    assert started == [4 + 1, LAYERS + (LAYERS - 3) + 1]
    assert isoshard.stats(model).gathers - before == 2 * LAYERS


@pytest.mark.ranks(2, transports=["c10d"])
def test_explicit_prefetch_starts_the_units_that_it_names():
    model, started = build(LARGE), []
    wrap(model, units=list(model))
    model[0].set_modules_to_forward_prefetch(list(model[1:4]))
    model[-1].set_modules_to_backward_prefetch(list(model[-3:-1]))
    model[0].register_forward_pre_hook(lambda *_: started.append(isoshard.stats(model).gathers))
    loss = model(torch.ones(1, LARGE)).sum()
    loss.backward()
    assert started == [1 + 3] and isoshard.stats(model).gathers == 2 * LAYERS
