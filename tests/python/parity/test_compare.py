"""`isoshard compare` on tensors whose difference is known, since the test made it."""

import html.parser
import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import isoshard
from isoshard.__main__ import main
from isoshard._tools.parity.comparing import diagnose
from isoshard._tools.parity.files import open_run

SHAPES = {"embed.weight": (60, 16), "up.weight": (37, 16), "up.bias": (37,), "down.weight": (16, 37), "gain": ()}


def gradients(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def noisy(tensors, error, seed=1):
    return {
        name: tensor * (1 + error * noise)
        for (name, tensor), noise in zip(tensors.items(), gradients(seed).values(), strict=True)
    }


def compared(folder, first, second, reference=None, **options):
    for name, tensors in {"a": first, "b": second, "r": reference}.items():
        torch.save(tensors, folder / name)
    return isoshard.compare(folder / "a", folder / "b", reference=reference and folder / "r", **options)


def causes(report):
    return {verdict.name: verdict.cause for verdict in report.findings}


def test_the_figures_are_those_of_fp64_arithmetic(tmp_path):
    first = gradients()
    second = noisy(first, 2e-3)
    report = compared(tmp_path, first, second, dtype=torch.bfloat16)
    assert report.ok and len(report.parameters) == len(SHAPES)
    for verdict in report.parameters:
        a, b = first[verdict.name].double(), second[verdict.name].double()
        assert verdict.relative_error == pytest.approx(((b - a).norm() / a.norm()).item(), rel=1e-12)
        assert verdict.roundings == pytest.approx(verdict.relative_error * 256)
        assert verdict.largest_difference == (b - a).abs().max() == (b - a)[tuple(verdict.largest_at)].abs()
        assert verdict.relative_error < verdict.expected_range[1] < 0.2


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_squares_neither_overflow_nor_vanish(tmp_path, scale):
    first = {name: tensor.double() * scale for name, tensor in gradients().items()}
    report = compared(tmp_path, first, {name: 3 * tensor for name, tensor in first.items()})
    assert [verdict.factor for verdict in report.parameters] == pytest.approx([3] * len(SHAPES))


def test_one_rounding_of_a_large_gradient_is_normal_and_explained(tmp_path):
    first = gradients()
    first["embed.weight"][3, 5] = 4622.0
    report = compared(tmp_path, first, {name: tensor.bfloat16().float() for name, tensor in first.items()})
    assert report.ok and report.compute_dtype == "bfloat16"
    assert "14 in 'embed.weight' at [3, 5], looks large only because" in report.summary[1]
    assert "32 apart" in report.summary[1]


def _zero_rows(tensor, rows):
    tensor[rows] = 0
    return tensor


FAULTS = {
    "all_zero": torch.zeros_like,
    "non_finite": lambda tensor: tensor.index_fill(0, torch.tensor(4), math.inf),
    "missing_shard": lambda tensor: _zero_rows(tensor.clone(), slice(13, 26)),
    "misplaced_shard": lambda tensor: torch.cat(tensor.chunk(2)[::-1]),
    "reshaped": lambda tensor: tensor.T,
    "constant_factor": lambda tensor: tensor * -1.5,
    "missing_parameter": lambda tensor: None,
    "unexplained": lambda tensor: tensor + 0.3 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(5)),
}


@pytest.mark.parametrize("cause", FAULTS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(2, 10**6), scale=st.sampled_from([1e-8, 1.0, 1e6]), swap=st.booleans(), narrow=st.booleans())
def test_a_fault_is_named_in_its_parameter_alone(tmp_path_factory, cause, seed, scale, swap, narrow):
    first = {name: tensor * scale for name, tensor in gradients(seed).items()}
    second = noisy(first, 4e-3 if narrow else 1e-7)
    faulty = FAULTS[cause](second["up.weight"] / scale)
    second["up.weight"] = None if faulty is None else faulty * scale
    runs = (second, first) if swap else (first, second)
    report = compared(tmp_path_factory.mktemp("runs"), *runs, dtype=torch.bfloat16 if narrow else None)
    assert causes(report) == {"up.weight": cause}
    assert report.parameters[0].name == "up.weight" and report.parameters[0].fix in report.summary[0]


@pytest.mark.parametrize(("factor", "words"), [(4, "whole number"), (2**-16, "loss scale"), (1.03, "Normalise")])
def test_a_common_factor_is_found_under_noise(tmp_path, factor, words):
    first = gradients()
    second = {name: tensor * factor for name, tensor in noisy(first, 4e-3).items()}
    report = compared(tmp_path, first, second, dtype=torch.bfloat16)
    assert causes(report) == dict.fromkeys(SHAPES, "constant_factor")
    assert report.parameters[0].factor == pytest.approx(factor, rel=2e-3) and words in report.summary[0]


def test_missing_and_extra_are_told_apart_and_a_lone_shard_is_known_by_its_size(tmp_path):
    first, second = gradients(), gradients()
    second["other"] = second.pop("gain")
    second["up.weight"] = second["up.weight"].chunk(4)[0]
    expected = {"gain": "missing_parameter", "other": "extra_parameter", "up.weight": "missing_shard"}
    assert causes(compared(tmp_path, first, second)) == expected


def test_runs_that_agree_on_nan_or_on_nothing_but_zeros_are_not_healthy(tmp_path):
    zeros = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    assert set(causes(compared(tmp_path, zeros, zeros)).values()) == {"all_zero"}
    broken = gradients() | {"gain": torch.tensor(math.nan)}
    assert causes(compared(tmp_path, broken, broken)) == {"gain": "non_finite"}


def test_a_gradient_that_is_truly_zero_raises_no_alarm(tmp_path):
    first, second = gradients(), noisy(gradients(), 1e-7)
    first["up.bias"], second["up.bias"] = 1e-7 * gradients(2)["up.bias"], 1e-7 * gradients(3)["up.bias"]
    assert compared(tmp_path, first, second).ok


def test_noise_in_a_table_is_not_taken_for_accumulation(tmp_path):
    first = gradients()
    first["embed.weight"] /= torch.arange(1, 61)[:, None]
    second = noisy(first, 4e-3)
    second["embed.weight"] += 0.05 * gradients(9)["embed.weight"]
    report = compared(tmp_path, first, second, dtype=torch.bfloat16)
    assert causes(report) == {"embed.weight": "unexplained"} and report.parameters[0].confidence == "unknown"


def test_without_metadata_the_assumed_dtype_is_stated_and_can_be_overridden(tmp_path):
    first, second = gradients(), noisy(gradients(), 4e-3)
    report = compared(tmp_path, first, second)
    assert (
        not report.ok and "assumed to be float32" in report.assumptions[0] and "--dtype bfloat16" in report.summary[0]
    )
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--dtype", "bfloat16"]) == 0


def test_integers_must_be_equal(tmp_path):
    first = gradients() | {"count": torch.tensor(1000)}
    report = compared(tmp_path, first, first | {"count": torch.tensor(1001)}, dtype=torch.bfloat16)
    assert causes(report) == {"count": "unexplained"}


def test_a_reference_tells_which_run_is_off_and_finds_a_fault_that_both_have(tmp_path):
    exact = gradients()
    first = exact | {"up.weight": 2 * exact["up.weight"], "down.weight": 3 * exact["down.weight"]}
    second = exact | {"down.weight": 3 * exact["down.weight"]}
    report = compared(tmp_path, first, second, exact)
    verdicts = {verdict.name: verdict for verdict in report.findings}
    assert verdicts["up.weight"].errors_against_reference == pytest.approx([1, 0])
    assert f"2 times as large in {tmp_path / 'a'} as in {tmp_path / 'r'}" in verdicts["up.weight"].explanation
    assert verdicts.keys() == {"up.weight", "down.weight"} and verdicts["down.weight"].relative_error == 0


def test_weights_from_another_seed_are_called_so(tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40)).state_dict()

    assert compared(tmp_path, state(0), state(0)).ok
    assert set(causes(compared(tmp_path, state(0), state(1))).values()) == {"different_weights"}


class _Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_the_command_writes_strict_json_and_keeps_names_as_text(tmp_path, capsys):
    name = "embed</title><script src=x></script>\x1b[2J.weight"
    first = gradients() | {name: torch.randn(30, 16)}
    save_file(first, tmp_path / "a")
    save_file(noisy(gradients(), 1e-7) | {name: 2 * first[name], "gain": torch.tensor(math.nan)}, tmp_path / "b")
    command = ["compare", str(tmp_path / "a"), str(tmp_path / "b")]

    assert main([*command, "--json", "--html", str(tmp_path / "page.html")]) == 1
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [(p["name"], p["cause"]) for p in result["parameters"][:2]] == [
        ("gain", "non_finite"),
        (name, "constant_factor"),
    ]
    page = _Tags((tmp_path / "page.html").read_text())
    assert {"svg", "circle", "rect", "table"} <= page.tags and not {"script", "src", "href"} & page.tags
    assert "by row of embed</title><script src=x>" in page.text

    assert main(command) == 1
    table = capsys.readouterr().out
    assert "\x1b" not in table and "constant factor" in table
    assert main([*command, "--html", str(tmp_path / "a")]) == 2
    (tmp_path / "mine.html").write_text("<!doctype html>My notes")
    assert main([*command, "--html", str(tmp_path / "mine.html")]) == 2
    assert (tmp_path / "mine.html").read_text().endswith("My notes")
    assert main([*command, "--html", str(tmp_path / "page.html")]) == 1


@pytest.mark.parametrize(("factor", "expected"), [(0.5, {"up.weight": "constant_factor"}), (1, {})])
def test_a_factor_is_named_in_a_layer_that_was_measured_to_be_noisy(tmp_path, factor, expected):
    first, second = gradients(), noisy(gradients(), 2e-3)
    second["up.weight"] = noisy(first, 0.05)["up.weight"] * factor
    compared(tmp_path, first, second)
    measured = {name: [0.025 if name == "up.weight" else 2e-3] for name in SHAPES}
    diagnosis = diagnose(open_run(tmp_path / "a"), open_run(tmp_path / "b"), torch.bfloat16, measured)
    assert causes(isoshard.Report.of(diagnosis, ["a", "b"])) == expected
