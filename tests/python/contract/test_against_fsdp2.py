"""Each case on isoshard and on stock FSDP2, on two ranks in fp32, where both must give the same bits."""

import dataclasses
import inspect
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import isoshard
from checks import assert_same_bits, device
from cluster import TRANSPORTS
from fsdp2_cases import CASES, JUDGED_BY_PLAIN
from places import ROOT


def _average_over_ranks(parameter):
    """A rank that has no gradient must join in too, so this runs when the gradients are read."""
    terms = [None, None]
    dist.all_gather_object(terms, parameter)
    terms = [term for term in terms if term is not None]
    return sum(terms[1:], terms[0]) / 2 if terms else None


def _averaged(seen):
    if isinstance(seen, dict):
        return {name: _average_over_ranks(gradient) for name, gradient in seen.items()}
    return type(seen)(map(_averaged, seen)) if isinstance(seen, list | tuple) else seen


def _assert_same(actual, expected, where="the result"):
    if isinstance(expected, torch.Tensor):
        assert_same_bits({where: actual}, {where: expected})
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            _assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            _assert_same(*pair, f"{where}[{index}]")
    else:
        assert not isinstance(actual, torch.Tensor) and actual == expected, f"{where}: {actual} for {expected}"


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(4)
def test_isoshard_does_what_fsdp2_does(name, tmp_path):
    def run(library):
        return CASES[name](
            SimpleNamespace(**vars(library), folder=tmp_path, name=library.__name__ + os.environ["ISOSHARD_TRANSPORT"])
        )

    if name in JUDGED_BY_PLAIN:
        expected = _averaged(CASES[name](SimpleNamespace(fully_shard=lambda *_, **__: None)))
    else:
        expected = run(fsdp)
    assert expected is not None, "the case gives nothing to compare"
    for transport in TRANSPORTS if device() == "cpu" else ["c10d"]:
        os.environ["ISOSHARD_TRANSPORT"] = transport
        _assert_same(run(isoshard), expected)


def _public_surface():
    """Every name of FSDP2 in the installed torch, with its arguments."""
    for name in fsdp._fully_shard.__all__:
        value = getattr(fsdp, name)
        if dataclasses.is_dataclass(value):
            yield name, [field.name for field in dataclasses.fields(value)]
        elif inspect.isclass(value):
            yield name, []
            for method, function in vars(value).items():
                if not method.startswith("_"):
                    yield method, list(inspect.signature(function).parameters)[1:]
        else:
            yield name, list(inspect.signature(value).parameters)


def test_the_migration_table_has_every_public_name_and_argument():
    rows = [line for line in (ROOT / "docs/migrating.md").read_text().splitlines() if line[:1] == "|"]
    first_cells = [re.findall(r"\w+", row.split("|")[1]) for row in rows]
    missing = []
    for name, arguments in _public_surface():
        words = {word for cell in first_cells if name in cell for word in cell}
        missing += [f"{name}: {word}" for word in (name, *arguments) if word not in words]
    assert not missing


def test_what_works_takes_the_arguments_that_torch_does():
    for name, arguments in _public_surface():
        ours = getattr(isoshard, name, None) or getattr(isoshard.FSDPModule, name, None)
        if inspect.isfunction(ours) and ours.__name__ != "refuse":
            taken = [argument for argument in inspect.signature(ours).parameters if argument != "self"]
            assert taken[: len(arguments)] == arguments, name  # Newer releases add more.
