"""Torchtitan's own trainer, on stock FSDP2 and under `isoshard run`. All runs validate as they go."""

import importlib.util
import itertools
import json
import shutil

import pytest
from torch.distributed import fsdp

from scripts import having_imported

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torchtitan") is None or not hasattr(fsdp.FSDPModule, "finalize_backward"),
    reason="torchtitan needs Python 3.11 and a recent torch",
)
_numbers = itertools.count()


@pytest.fixture(scope="module")
def output_of():
    # Not torchtitan itself, which would take FSDP2's `fully_shard` before the switch.
    with having_imported(
        "datasets", "grain.python", "renderers", "attn_gym.linear", "torch._inductor.compile_fx"
    ) as run:
        yield run


@pytest.fixture
def train(output_of, tmp_path):
    def run(ranks, on_isoshard, resume_from=None, switch=(), name=None, **options):
        """Returns the losses and norms of every rank, and the run's folder."""
        shutil.rmtree(folder := tmp_path / (name or str(next(_numbers))), ignore_errors=True)
        folder.mkdir()
        (folder / "options.json").write_text(json.dumps(options | {"is_switched": bool(switch)}))
        if resume_from is not None:
            shutil.copytree(resume_from / "checkpoint/step-2", folder / "checkpoint/step-2")
        command = "-m", "torchtitan.train", "--module", "titan.recipes", "--config", "from_options"
        output_of(*("isoshard", "run") * on_isoshard, *switch, *command, "--output-dir", folder, ranks=ranks)
        lines = [line for path in sorted(folder.glob("metrics-*")) for line in path.read_text().splitlines()]
        records = list(map(json.loads, lines))
        assert {record.pop("is_on_isoshard", on_isoshard) for record in records} == {on_isoshard}
        return records, folder

    return run


def pipeline(schedule):
    return {"pipeline_parallel_degree": 2, "num_pp_microbatches": 4, "pipeline_parallel_schedule": schedule}


def case(name, ranks, model, fan_in=None, is_quick=False, **options):
    return pytest.param(ranks, {"model": model, **options}, fan_in, id=name, marks=() if is_quick else pytest.mark.slow)


TP, EP, HSDP = {"tensor_parallel_degree": 2}, {"expert_parallel_degree": 2}, {"data_parallel_replicate_degree": 2}


# Two terms have one sum. Where a step exchanges a gradient twice, FSDP2 adds each pair first, as the tree (2,) does.
@pytest.mark.parametrize(
    ("ranks", "options", "fan_in"),
    [
        case("llama", 2, "llama"),
        case("llama, with types checked", 2, "llama", checks_types=True),
        case("llama, accumulating", 2, "llama", (2,), micro_batches=6),
        case("llama, replicated", 2, "llama", parallelism=HSDP),
        case("llama, hsdp", 4, "llama", (2, 2), parallelism=HSDP),
        case("llama, tensor", 4, "llama", parallelism=TP, checks_types=True),
        case("llama, 1F1B", 4, "llama", (2,), parallelism=pipeline("1F1B")),
        case("llama, interleaved", 4, "llama", (2,), parallelism=pipeline("Interleaved1F1B")),
        case("qwen", 2, "qwen", (2,), words=32),
        case("qwen, tensor", 4, "qwen", (2,), words=32, parallelism=TP, layers=2, is_quick=True),
        case("deepseek", 2, "deepseek"),
        case("deepseek, experts", 2, "deepseek", parallelism=EP, layers=2, is_quick=True),
        case("deepseek, experts and tensor", 4, "deepseek", parallelism=EP | TP),
        case("deepseek, experts and a pipeline", 4, "deepseek", (2,), parallelism=EP | pipeline("Interleaved1F1B")),
        case("qwen's experts", 2, "qwen_moe", parallelism=EP, layers=1),
    ],
)
def test_losses_and_norms_are_stocks_bit_for_bit(train, ranks, options, fan_in):
    assert train(ranks, True, fan_in=fan_in, **options)[0] == train(ranks, False, **options)[0]


@pytest.mark.slow
def test_zero_bubble_gives_what_stock_gives_without_a_split_backward(train):
    """Stock's own zero-bubble run has a gradient norm that is 0.2% smaller than on its other schedules."""
    ours, _ = train(4, True, model="llama", parallelism=pipeline("InterleavedZeroBubble"))
    stock, _ = train(4, False, model="llama", parallelism=pipeline("Interleaved1F1B"))
    assert ours == [pytest.approx(record, rel=1e-5) for record in stock]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"model": "qwen", "words": 32}),
        (4, {"model": "deepseek", "parallelism": EP}),
        (4, {"model": "deepseek", "parallelism": EP | HSDP, "micro_batches": 8}),
        (4, {"model": "llama", "parallelism": TP, "dtype": "bfloat16"}),
        (4, {"model": "llama", "parallelism": pipeline("ZBVZeroBubble")}),
    ],
    ids=str,
)
def test_they_are_close_where_the_sums_have_different_orders(train, ranks, options):
    ours, stock = train(ranks, True, **options)[0], train(ranks, False, **options)[0]
    assert ours[0]["loss"] == stock[0]["loss"]
    assert ours == [pytest.approx(record, rel=5e-3) for record in stock]


@pytest.mark.parametrize(
    ("ranks", "options", "is_saved_by_isoshard"),
    [
        pytest.param(2, {"model": "qwen", "layers": 2}, True, marks=pytest.mark.slow),
        pytest.param(2, {"model": "deepseek", "parallelism": EP, "layers": 2}, False, marks=pytest.mark.slow),
        (2, {"model": "llama", "parallelism": pipeline("Interleaved1F1B"), "layers": 2}, True),
    ],
    ids=str,
)
def test_a_resumed_run_goes_on_as_the_first_did(train, ranks, options, is_saved_by_isoshard):
    first, folder = train(ranks, is_saved_by_isoshard, saves=True, **options)
    resumed, _ = train(ranks, True, folder, saves=True, **options)
    assert resumed and resumed == [record for record in first if record["step"] > 2]


@pytest.fixture
def own_loader(tmp_path):
    texts = [{"text": f"{number} squared is {number**2}." * (1 + number % 3)} for number in range(40)]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, texts)))
    return {"model": "llama", "layers": 2, "texts": str(tmp_path / "texts.jsonl")}


def hashes_in(records):
    return {(record["step"], record["weights"]) for record in records if "weights" in record}


@pytest.mark.slow
def test_the_switch_gives_one_hash_on_any_ranks_and_across_a_resume(train, own_loader):
    switch = ["--reproducible", "--micro-batches=4"]
    runs = [train(ranks, True, switch=switch, saves=True, **own_loader) for ranks in (1, 2, 3)]
    expected = hashes_in(runs[0][0])
    assert len({weights for _, weights in expected}) == 4 and all(hashes_in(each) == expected for each, _ in runs)
    resumed, _ = train(2, True, runs[2][1], switch=["--reproducible"], saves=True, **own_loader)
    assert hashes_in(resumed) == {(step, weights) for step, weights in expected if step > 2}


@pytest.mark.slow
def test_a_job_that_saves_nothing_goes_on_from_its_snapshots_on_other_ranks(train, own_loader, tmp_path):
    switch = ["--reproducible", "--micro-batches=4"]
    expected = hashes_in(train(1, True, switch=switch, **own_loader)[0])
    switch += [f"--snapshots={tmp_path / 'snapshots'}", "--snapshot-every=1"]
    with pytest.raises(AssertionError, match="a fault in step 3"):
        train(3, True, switch=switch, name="job", fails_in=3, **own_loader)
    resumed, _ = train(2, True, switch=switch, name="job", **own_loader)
    assert hashes_in(resumed) == {(step, weights) for step, weights in expected if step > 2}
    assert list((tmp_path / "snapshots").iterdir()) == []


@pytest.mark.slow
def test_under_the_switch_ranks_learn_what_one_stock_rank_does(train, own_loader):
    ours = train(2, True, switch=["--reproducible"], micro_batches=3, **own_loader)[0]
    stock = train(1, False, micro_batches=3, **own_loader)[0]
    ours, stock = ([(each["loss"], each["norm"]) for each in run if "norm" in each][:4] for run in (ours, stock))
    assert ours == [pytest.approx(each, rel=1e-4) for each in stock]
