"""`stats(model).units` puts memory, bytes and waits down to the unit that caused them."""

import time

import pytest
import torch
from torch import nn

import isoshard
from checks import rank, wrap


def build(*widths):
    model = nn.Sequential(*(nn.Linear(64, width, bias=False) for width in widths))
    return wrap(model, dtype=torch.float32, units=list(model))


@pytest.mark.ranks(2)
def test_each_unit_has_its_own_memory_and_bytes_and_another_model_adds_none():
    model, other = build(64, 256), build(64)
    model(torch.ones(1, 64)).sum().backward()
    totals = isoshard.stats(model)
    other(torch.ones(1, 64)).sum().backward()
    root, small, large = units = isoshard.stats(model).units
    assert [unit.name for unit in units] == ["Sequential", "0", "1"] and root.shard_bytes == root.gather_bytes == 0
    for unit, whole in ((small, 64 * 64 * 4), (large, 256 * 64 * 4)):
        assert (unit.whole_bytes, unit.shard_bytes, unit.gradient_bytes) == (whole, whole // 2, whole // 2)
        assert unit.gather_bytes == unit.gathers * whole // 2 > 0 and unit.exchanges == 1
        assert whole // 2 <= unit.exchange_bytes <= whole
    assert sum(unit.gather_bytes for unit in units) == totals.gather_bytes
    assert sum(unit.exchange_bytes for unit in units) == totals.exchange_bytes
    header, *rows = str(units).splitlines()
    assert [row.split()[0] for row in rows] == ["Sequential", "0", "1", "All"] and "0.07 MB" in rows[2]
    assert {len(row) for row in rows} == {len(header)}


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2)
def test_a_wait_for_a_late_rank_is_put_down_to_a_unit_and_to_the_total():
    model = build(64, 64, 64, 64, 64)
    for _ in range(4):
        model(torch.ones(1, 64)).sum().backward()
    model[0].register_forward_hook(lambda *_: time.sleep(0.3 * rank()))
    model(torch.ones(1, 64)).sum().backward()
    totals = isoshard.stats(model)
    waits = sum(unit.seconds_waiting_for_gathers + unit.seconds_waiting_for_exchanges for unit in totals.units)
    assert waits <= totals.seconds_waiting
    assert rank() or sum(unit.seconds_waiting_for_gathers for unit in totals.units[2:]) > 0
