"""The README's claims that no test of a feature runs as they are worded."""

import re

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from checks import ranks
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
