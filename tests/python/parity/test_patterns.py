"""The faults that people make are named where the gradients show them, and described where they do not."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import isoshard
from isoshard.__main__ import main

ROWS = (2, 3, 5, 6)
SHARES = [rows / sum(ROWS) for rows in ROWS]
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(400, 32), nn.Sequential(*(Block() for _ in range(3)))
        self.head = nn.Linear(32, 400, bias=False)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.head.weight = self.embed.weight if is_tied else nn.Parameter(self.embed.weight.detach().clone())

    def forward(self, k):
        tokens = torch.randint(400, (ROWS[k % 4], 17), generator=torch.Generator().manual_seed(k))
        return nn.functional.cross_entropy(self.head(self.blocks(self.embed(tokens[:, :-1]))).float().mT, tokens[:, 1:])


def dump(file, dtype, shares=SHARES, is_tied=False, spoil=lambda model: None, autocast=False):
    model = Model(is_tied).to(torch.float32 if autocast else dtype)
    for k, share in enumerate(shares):
        with torch.autocast("cpu", enabled=autocast and dtype == torch.bfloat16):
            loss = model(k)
        (loss * share).backward() if share else None
    spoil(model)
    isoshard.dump_gradients(model, file, compute_dtype=dtype)
    return file


def compared(folder, dtype, first=None, **second):
    return isoshard.compare(
        dump(folder / "a", dtype, autocast=True, **first or {}), dump(folder / "b", dtype, **second)
    )


def causes(report):
    return {verdict.cause for verdict in report.findings}


@every_dtype
def test_a_healthy_pair_is_told_what_to_expect_and_what_could_hide(tmp_path, dtype):
    text = " ".join((report := compared(tmp_path, dtype)).summary)
    assert report.ok and "Roundings is that in units" in str(report)
    assert dtype == torch.float32 or all(
        words in text for words in ("expect up to 3.1%", "could hide", "--reproducible")
    )


@every_dtype
@pytest.mark.parametrize(
    "shares, cause",
    [
        ([0, *SHARES[1:]], "micro_batch_weights"),
        ([*SHARES[:3], 2 * SHARES[3]], "micro_batch_weights"),
        ([0.25] * 4, "micro_batch_weights"),
        ([*SHARES, 0.5, 0.5], "stale_gradients"),
        ([0] * 4 + SHARES, "unexplained"),
        ([*SHARES[:3], 0, 0, 0, 0, SHARES[3]], "unexplained"),
        ([4 * share for share in SHARES], "constant_factor"),
    ],
)
def test_a_tables_rows_tell_how_the_micro_batches_differ(tmp_path, dtype, shares, cause):
    assert causes(compared(tmp_path, dtype, shares=shares)) == {cause}


@every_dtype
def test_with_no_rows_to_tell_a_mean_of_means_is_described_and_not_named(tmp_path, dtype):
    report = compared(tmp_path, dtype, {"is_tied": True}, is_tied=True, shares=[0.25] * 4)
    assert causes(report) == {"unexplained"} and "weight their micro-batches alike" in report.summary[0]
    assert "of 16 tensors" in report.summary[1] and "cosine" in report.summary[1]


@every_dtype
@pytest.mark.parametrize("has_metadata", [True, False])
def test_untied_weights_are_named(tmp_path, dtype, has_metadata):
    files = [dump(tmp_path / "a", dtype, is_tied=True), dump(tmp_path / "b", dtype)]
    for file in [] if has_metadata else files:
        torch.save({name: values.clone() for name, values in load_file(file).items()}, file.with_suffix(".pt"))
    files = files if has_metadata else [file.with_suffix(".pt") for file in files]
    for report in (isoshard.compare(*files), isoshard.compare(*files[::-1])):
        assert {v.name: v.cause for v in report.findings} == {"embed.weight": "untied", "head.weight": "untied"}


@every_dtype
@pytest.mark.parametrize("share", [1, SHARES[1]])
@pytest.mark.parametrize("blocks, cause", [(3, "not_reduced"), (1, "unexplained")])
def test_norms_with_one_ranks_gradient_are_named_if_all_have_it(tmp_path, dtype, share, blocks, cause):
    def keep_own(model):
        norms = [block.norm.weight for block in model.blocks[:blocks]]
        for norm, own in zip(norms, torch.autograd.grad(model(1) * share, norms), strict=True):
            norm.grad = own

    report = compared(tmp_path, dtype, spoil=keep_own)
    assert {v.name: v.cause for v in report.findings} == {f"blocks.{n}.norm.weight": cause for n in range(blocks)}


def noise_of(size):
    def spoil(model):
        for parameter in model.parameters():
            parameter.grad *= 1 + size * torch.randn_like(parameter)

    return spoil


def test_an_error_in_every_tensor_widens_no_limit_and_leads_the_summary(tmp_path):
    def spoil(model):
        noise_of(0.06)(model)
        model.blocks[0].up.bias.grad.zero_()

    report = compared(tmp_path, torch.bfloat16, spoil=spoil)
    assert len(report.findings) == 17 and report.summary[0].startswith("An unexplained difference")


def test_a_reference_shows_a_run_that_is_much_worse_than_the_other(tmp_path):
    def as_if_trained(model, noise=0):
        """Such a model is allowed more."""
        noise_of(noise)(model)
        for number, block in enumerate(model.blocks):
            block.norm.weight.data += number

    first = dump(tmp_path / "a", torch.bfloat16, autocast=True, spoil=as_if_trained)
    second = dump(tmp_path / "b", torch.bfloat16, spoil=lambda model: as_if_trained(model, 0.05))
    assert isoshard.compare(first, second).ok
    report = isoshard.compare(first, second, reference=dump(tmp_path / "r", torch.float32, spoil=as_if_trained))
    assert not report.ok and "In B it is" in report.summary[0]


def test_one_coarse_vector_does_not_make_an_fp32_run_pass_for_bf16(tmp_path):
    for name, size in (("a", 0), ("b", 0.02)):
        model = Model()
        model(0).backward()
        noise_of(size)(model)
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.save(gradients | {"key.bias": torch.randn(64).bfloat16().float() * 1e-12}, tmp_path / name)
    report = isoshard.compare(tmp_path / "a", tmp_path / "b")
    assert report.compute_dtype == "float32" and not report.ok


@pytest.mark.parametrize("value", [-0.0, 1e-45])
def test_exact_finds_any_bit(tmp_path, value):
    for name, first in (("a", 0.0), ("b", value)):
        torch.save({"weight": torch.tensor([first, 1, 2, 3]), "bias": torch.ones(4)}, tmp_path / name)
    files = [str(tmp_path / name) for name in "ab"]
    assert main(["compare", *files]) == main(["compare", files[0], files[0], "--exact"]) == 0
    assert main(["compare", *files, "--exact"]) == 1
    assert [verdict.name for verdict in isoshard.compare(*files, exact=True).findings] == ["weight"]


def deep_network():
    layers = [(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(30)]
    return nn.Sequential(*(layer for three in layers for layer in three)), torch.randn(4, 8, 6, 6)


def norm_over_many_tokens():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), nn.LayerNorm(8)), torch.randn(768, 8)


@pytest.mark.parametrize("build", [deep_network, norm_over_many_tokens])
def test_noise_that_looks_like_a_fault_is_left_undecided_and_the_run_that_it_names_tells(build, tmp_path):
    def run(dtype, factor=1):
        torch.manual_seed(0)
        model, inputs = build()
        weights = factor * (0.5 + torch.rand_like(inputs))
        (model.to(dtype)(inputs.to(dtype)) * weights).sum().backward()
        isoshard.dump_gradients(model, file := tmp_path / f"{dtype}-{factor}")
        return file

    report = isoshard.compare(run(torch.float32), run(torch.bfloat16))
    assert report.ok and report.parameters[0].is_undecided and "rounding, or a fault" in report.text()
    assert "Noise cannot be told from a fault" in report.summary[0] and "runs in float32" in report.summary[0]
    assert not isoshard.compare(run(torch.float32), run(torch.bfloat16, factor=4)).ok
    assert isoshard.compare(run(torch.float64), run(torch.float32)).ok
    assert not isoshard.compare(run(torch.float64), run(torch.float32, factor=1.2)).ok


@pytest.mark.parametrize("is_hard", [True, False])
def test_a_router_whose_gradient_comes_from_ties_is_undecided_and_another_ones_lost_shard_is_found(is_hard, tmp_path):
    def run(dtype):
        torch.manual_seed(0)
        model = nn.ModuleDict({"router": nn.Linear(16, 4, bias=False), "body": nn.Linear(16, 16)})
        if is_hard:
            model["router"].weight.data[1] = model["router"].weight[0] + 0.001 * torch.randn(16)  # So that many tie.
        model, inputs = model.to(dtype), torch.randn(512, 16).to(dtype)
        scores = model["router"](inputs)
        if is_hard:
            scores = scores.masked_fill(scores < scores.amax(1, keepdim=True), -torch.inf)
        (scores.softmax(1).max(1, keepdim=True).values * model["body"](inputs)).square().mean().backward()
        if not is_hard and dtype == torch.bfloat16:
            model["router"].weight.grad[2:] = 0
        isoshard.dump_gradients(model, file := tmp_path / str(dtype))
        return file

    report = isoshard.compare(run(torch.float32), run(torch.bfloat16))
    assert [each.cause for each in report.findings] == ([] if is_hard else ["missing_shard"])
    assert ("runs in float32" in report.summary[0]) == is_hard


@pytest.mark.parametrize(
    ("name", "dtype", "typical", "errors"),
    [("0.weight", torch.float16, 0.0008, (0.007, 0.3)), ("5.weight", torch.bfloat16, 0.07, (0.7, 1.2))],
    ids=["a table whose rows are equally off", "a norm among noisy layers"],
)
def test_one_tensor_that_stands_out_a_little_is_undecided_and_one_that_does_so_by_far_is_found(
    name, dtype, typical, errors, tmp_path
):
    """The gradients are drawn, and then given errors of those sizes."""

    def run(error):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(32, 64), *(nn.Linear(64, 64) for _ in range(4)), nn.LayerNorm(64))
        for each, parameter in model.named_parameters():
            exact, noise = torch.randn(2, *parameter.shape)
            parameter.grad = (
                (exact + noise * (error if each == name else typical)).to(dtype).float() if error else exact
            )
        isoshard.dump_gradients(model, file := tmp_path / str(error), compute_dtype=dtype)
        return file

    little, far = (isoshard.compare(run(0), run(error)) for error in errors)
    assert little.ok and [each.name for each in little.parameters if each.is_undecided] == [name]
    assert [each.name for each in far.findings] == [name]
