"""The README's claims that no test of a feature runs as they are worded."""

import re

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from checks import as_bytes, rank, ranks, switch_on, weights_of
from places import ROOT

README = " ".join((ROOT / "README.md").read_text().split())


def figures(table, row):
    """The numbers in a row of the performance page, without their quartiles."""
    page = (ROOT / "docs/performance.md").read_text()
    cells = re.search(rf"<!-- {table} -->.*?\n\| {re.escape(row)} \|([^\n]*)", page, re.DOTALL)[1]
    return [float(each) for each in re.findall(r"[\d.]+", re.sub(r"\(.*?\)", "", cells))]


def test_its_figures_are_those_of_the_performance_page():
    over_fsdp2 = [a / b for a, b in zip(figures("steps", "isoshard"), figures("steps", "FSDP2"), strict=True)]
    over_ddp = figures("ratios", "Step over DDP's: small layers, large layers, compute-bound")
    memory = figures("ratios", "The same with torch's own memory")[0]
    on_hosts = [figures("switch_on_hosts", row)[4] for row in ("DDP", "FSDP2")]
    expected = [min(over_fsdp2), max(over_fsdp2), min(over_ddp), max(over_ddp), memory, *on_hosts]
    stated = re.findall(r"\d\.\d\d", README.partition("## Speed")[2].partition("## Manual")[0])
    assert stated == [f"{figure:.2f}" for figure in expected]


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["auto"])
def test_the_error_that_it_quotes_is_fsdp2s_and_goes_away_with_the_import():
    def train(fully_shard):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).bfloat16())
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks(),)), mp_policy=policy)
        model(torch.ones(4)).sum().backward()
        return [parameter.grad.dtype for parameter in model.parameters()]

    with pytest.raises(AssertionError, match=re.search("`(FSDP expects .*?)`", README)[1]):
        train(fsdp.fully_shard)
    assert train(isoshard.fully_shard) == [torch.float32] * 2 + [torch.bfloat16] * 2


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


@pytest.mark.devices("cpu")
@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["auto"])
def test_a_loop_that_draws_its_own_batches_stops_unedited():
    with pytest.raises(RuntimeError, match="^isoshard: .*micro_batches"):
        loop_that_draws_its_batches(is_converted=False)


@pytest.mark.devices("cpu")
@pytest.mark.reproducible
def test_that_loop_is_exact_after_the_guides_edits(cluster):
    (expected,) = cluster.run(loop_that_draws_its_batches, 1, is_converted=True)
    for count in (2, 4):
        assert cluster.run(loop_that_draws_its_batches, count, is_converted=True) == [expected] * count
