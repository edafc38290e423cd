"""A loop that draws its own batches, as nanoGPT does: the README's table, and docs/guides/own-loop.md."""

import pytest
import torch
from torch import nn

import isoshard
from checks import as_bytes, rank, ranks, switch_on, weights_of

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]


def loop_that_draws_its_batches(is_converted):
    """Each rank has a seed of its own and fetches its next batch ahead, until the guide's four edits are made."""
    switch_on()
    torch.manual_seed(0 if is_converted else rank())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4)))
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.arange(400.0).view(-1, 4).sin()
    count = 6 if is_converted else 6 // ranks()
    batch = data[torch.randint(100, (2,))]
    for _ in range(3):
        for k in isoshard.micro_batches(model, count) if is_converted else range(count):
            model.require_backward_grad_sync = k == count - 1
            if is_converted:
                batch = data[torch.randint(100, (2,))]
            loss = (model(batch) - batch).square().mean() / count
            if not is_converted:
                batch = data[torch.randint(100, (2,))]
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return as_bytes(weights_of(model.module))


@pytest.mark.ranks(2, transports=["auto"])
def test_a_loop_that_draws_its_own_batches_stops_unedited():
    with pytest.raises(RuntimeError, match="(?s)^isoshard: .*draws random numbers.*micro_batches"):
        loop_that_draws_its_batches(is_converted=False)


def test_that_loop_is_exact_after_the_guides_edits(cluster):
    (expected,) = cluster.run(loop_that_draws_its_batches, 1, is_converted=True)
    for count in (2, 4):
        assert cluster.run(loop_that_draws_its_batches, count, is_converted=True) == [expected] * count
