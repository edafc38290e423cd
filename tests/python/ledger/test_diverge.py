"""`isoshard diverge` places the first difference between two runs, whatever their ranks."""

import json
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import isoshard
import simulator
from checks import rank, ranks, switch_on, wrap
from cluster import Cluster
from isoshard.__main__ import main
from isoshard._tools.ledger.file import Reader
from ledgers import MICRO_BATCHES, STEPS, Flip, batch_of, build, diverge, loss_of, place_of, train
from models import feature_batches
from pipelines import Pipeline
from places import DATA
from scripts import output_of


@pytest.fixture(scope="module")
def clean(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    cluster.run(train, 3, path=folder / "ledger", checkpoint=folder / "checkpoint")
    return folder / "ledger"


@pytest.mark.parametrize("count, strategy", [(0, "full"), (2, "zero2"), (2, "replicate")])
def test_clean_runs_agree_on_any_ranks(cluster, clean, tmp_path, capsys, count, strategy):
    cluster.run(train, count, path=tmp_path / "other", strategy=strategy)
    assert main(["diverge", str(clean), str(tmp_path / "other")]) == 0
    text = capsys.readouterr().out
    assert "all 4 common steps" in text and "ranks: 3 in A" in text


def flip_bits(folder, count):
    draw, names = random.Random(0), [name for name, _ in build().named_parameters()]
    undisturbed, outcomes = train(folder / "clean"), set()
    for case in range(count):
        where = ("inputs", "term", "sum", "weights", "state")[case % 5]
        numbers = draw.randrange(1, STEPS), draw.randrange(MICRO_BATCHES), draw.choice(names), draw.randrange(999)
        flip = Flip(where, *numbers, draw.choice([*range(30), 31]))
        history = train(folder / str(case), flip=flip)
        dist.barrier()
        expected = {
            "inputs": (flip.step, flip.micro_batch, "inputs", None),
            "term": (flip.step, flip.micro_batch, "term", flip.parameter),
        }.get(where, (flip.step, None, where, flip.parameter))
        if where == "state":
            step = next((step for step in range(STEPS) if history[step] != undisturbed[step]), None)
            expected = (None,) * 4 if step is None else (step, None, "update", flip.parameter)
            outcomes.add(step is None)
        assert place_of(diverge(folder / "clean", folder / str(case))) == expected, flip
    return outcomes


def test_each_flipped_bit_is_placed_at_the_first_step_that_shows_it(cluster, tmp_path, is_thorough):
    assert cluster.run(flip_bits, 2, folder=tmp_path, count=200 if is_thorough else 60)[0] == {False, True}


@pytest.mark.parametrize(
    "options, place, cause, words",
    [
        ({"seed": 1}, (0, None, "weights", "0.0.weight"), "starting_weights", "other starting weights"),
        ({"flip": Flip("weights", 2)}, (2, None, "weights", "1.0.weight"), "changed_weights", "something else"),
        ({"flip": Flip("inputs", 1, 4)}, (1, 4, "inputs", None), "data", "other data"),
        ({"flip": Flip("term", 3, 5)}, (3, 5, "term", "1.0.weight"), "one_rank", "rank 2 in A and on rank 1 in B"),
        ({"tree": (2,)}, (0, None, "sum", "0.0.weight"), "summation", "another order"),
        ({"lr": 0.02}, (0, None, "update", "0.0.weight"), "optimizer", "[0.01] in A and [0.02] in B"),
    ],
)
def test_it_says_what_the_difference_means(cluster, clean, tmp_path, capsys, options, place, cause, words):
    cluster.run(train, 2, path=tmp_path / "other", **options)
    assert main(["diverge", str(clean), str(tmp_path / "other"), "--json", "--html", str(tmp_path / "page")]) == 1
    found = json.loads(capsys.readouterr().out)
    assert tuple(found[key] for key in ("step", "micro_batch", "stage", "parameter")) == place
    assert found["cause"] == cause and words in found["explanation"]
    assert ("reduction tree" in found["set_up"]) == ("tree" in options)
    assert f"In step {place[0]}, {place[2]} differs" in (tmp_path / "page").read_text()


def train_as_a_stock_script(path, wrapping="blocks", noise=0.0):
    """The mean, no_sync, bf16, dropout, torch's clipping and two optimizers."""
    switch_on(fan_in=(2,))
    model, options = build(dropout=0.2), {"mp_policy": isoshard.MixedPrecisionPolicy(torch.bfloat16)}
    if wrapping == "hybrid":
        options["mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        options["shard_placement_fn"] = lambda parameter: Shard(parameter.ndim - 1)
    for module in [*(model if wrapping == "blocks" else ()), model]:
        isoshard.fully_shard(module, **options)
    optimizers = [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[1:].parameters(), 0.1)]
    with isoshard.Ledger(path, model):
        for step in range(3):
            with torch.no_grad():
                model.eval()(batch_of(9, rank()))
            for k in range(rank(), 8, ranks()):
                model.train().set_requires_gradient_sync(k + ranks() >= 8)
                (loss_of(model, batch_of(step, k)) * (1 + noise) / (8 // ranks())).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


@pytest.fixture(scope="module")
def own_cluster():
    """Reproducible mode has no off."""
    cluster = Cluster()
    yield cluster
    cluster.stop()


def test_a_stock_script_agrees_between_meshes_unless_an_operator_differs(own_cluster, tmp_path):
    for name, count, options in [("a", 1, {}), ("b", 4, {"wrapping": "hybrid"}), ("c", 2, {"noise": 0.01})]:
        own_cluster.run(train_as_a_stock_script, count, path=tmp_path / name, **options)
    same, found = (diverge(tmp_path / "a", tmp_path / name) for name in "bc")
    assert same.ok and same.steps_compared == 3
    assert (*place_of(found), found.cause) == (0, 0, "term", "2.0.bias", "operator")


def train_with_the_sampler(path, fan_in, recheck_every=None):
    model, data = build(), [batch_of(0, number)[0] for number in range(14)]
    isoshard.set_reduction_tree(wrap(model, units=list(model)), (2,))
    sampler, optimizer = isoshard.MicroBatchSampler(data, 1, 7, fan_in=fan_in), isoshard.AdamW(model.parameters())
    with isoshard.Ledger(path, model, recheck_every=recheck_every):
        for step in sampler.steps(torch.utils.data.DataLoader(data, batch_sampler=sampler), until=4):
            for _, batch in step.run(model):
                loss_of(model, batch).backward()
            optimizer.step(max_norm=1.0)
            optimizer.zero_grad()


def test_fillers_dealt_branches_and_rechecks_leave_no_trace(cluster, tmp_path):
    cluster.run(train_with_the_sampler, 0, path=tmp_path / "one", fan_in=None)
    for number, options in enumerate([{"fan_in": None}, {"fan_in": (2,)}, {"fan_in": (2,), "recheck_every": 1}]):
        cluster.run(train_with_the_sampler, 3, path=tmp_path / str(number), **options)
        assert diverge(tmp_path / "one", tmp_path / str(number)).ok
    assert Reader(tmp_path / "1")[0].ranks == [0, 0, 1, 1, 2, 2, 0]


@pytest.mark.devices("simulated", "cuda")
@pytest.mark.ranks(2)
def test_on_an_accelerator_a_step_is_written_one_step_later_and_the_last_at_the_end(tmp_path):
    train(tmp_path / "clean", recheck_every=2)
    train(tmp_path / "same", "replicate")
    train(tmp_path / "spoilt", flip=Flip("inputs", 3, 3))
    dist.barrier()
    assert diverge(tmp_path / "clean", tmp_path / "same").ok
    assert place_of(diverge(tmp_path / "clean", tmp_path / "spoilt")) == (3, 3, "inputs", None)


@pytest.mark.parametrize("is_new", [False, True])
def test_a_run_that_was_killed_in_a_line_and_resumed_on_other_ranks_agrees(cluster, clean, tmp_path, is_new):
    path = tmp_path / "ledger"
    if not is_new:
        cluster.run(train, 2, path=path, flip=Flip("inputs", 2))
        path.write_bytes(path.read_bytes()[:-40])
        assert diverge(clean, path).step == 2
    cluster.run(train, 0, path=path, steps=range(2, STEPS), checkpoint=clean.with_name("checkpoint"))
    for found in (diverge(clean, path), diverge(path, clean)):
        assert found.ok and found.steps_compared == (2 if is_new else 4)


def test_one_process_replays_a_larger_jobs_steps_from_a_checkpoint(clean, capsys):
    before, options = clean.read_bytes(), {"steps": range(2, 5), "checkpoint": clean.with_name("checkpoint")}
    train(clean, replay=True, **options)
    lines = capsys.readouterr().err.splitlines()
    assert "step 2 has the bits" in lines[0] and "step 3 has the bits" in lines[1] and "not checked" in lines[2]
    with pytest.raises(RuntimeError, match="first differ in step 3, micro-batch 4, at the stage 'term'"):
        train(clean, replay=True, flip=Flip("term", 3, 4), **options)
    assert clean.read_bytes() == before


def test_a_ledger_of_version_1_still_opens():
    old = Reader(DATA / "ledger-v1.jsonl")
    assert old.steps == [0, 1, 2, 3] and old[3].ranks == [0, 1] * 3 and old[3].header.set_up["ranks"] == "2"
    assert old[3].by_name("weights") == old[2].by_name("update") and len(old[0].by_name("sum")) == 6


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"), None),
        (lambda text: b"\n".join(json.dumps(json.loads(line)).encode() for line in text.splitlines()), None),
        (lambda text: text.decode().encode("utf-16"), "is not a ledger"),
        (lambda text: text.partition(b"\n")[2], "is not a ledger"),
        (lambda text: b"", "has no step yet"),
        (lambda text: text.replace(b'"version":1', b'"version":2'), "has version 2"),
        (lambda text: text.replace(b'"sum":"', b'"sum":"AAAAAAAAAAAAAAAA', 1), "step 0 of .* is damaged"),
        (lambda text: text.replace(b'2]}\n{"step":2', b'\n{"step":2'), "is damaged at byte"),
        (
            lambda text: text.replace(b'"is_reproducible":false', b'"is_reproducible":true').replace(
                b'"step":', b'"step":1'
            ),
            None,
        ),
    ],
)
def test_a_file_that_was_changed_gives_the_same_answer_or_its_cause(clean, tmp_path, change, cause):
    (tmp_path / "other").write_bytes(change(clean.read_bytes()))
    if cause is None:
        assert diverge(clean, tmp_path / "other").ok
    else:
        with pytest.raises(RuntimeError, match=cause):
            diverge(clean, tmp_path / "other")
        assert main(["diverge", str(clean), str(tmp_path / "other")]) == 2


def test_names_stay_text_on_the_page(clean, tmp_path):
    (tmp_path / "other").write_bytes(clean.read_bytes().replace(b"0.0.bias", b"<script>"))
    assert main(["diverge", str(tmp_path / "other"), str(clean), "--html", str(tmp_path / "page")]) == 1
    assert "&lt;script&gt;" in (tmp_path / "page").read_text() and "<script>" not in (tmp_path / "page").read_text()


@pytest.mark.ranks(2, transports=["shm"])
def test_another_kind_of_file_is_left_alone_and_every_rank_hears_of_it(tmp_path):
    (tmp_path / "notes").write_text("mine") if rank() == 0 else None
    with pytest.raises(RuntimeError, match="notes is not a ledger"):
        train(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_step_takes_a_few_kilobytes_for_as_many_tensors_as_a_7b_model_has(tmp_path):
    model = wrap(nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(291))))
    optimizer, sizes = torch.optim.SGD(model.parameters()), []
    with isoshard.Ledger(tmp_path / "ledger", model):
        for step in range(2):
            for k in range(8):
                loss_of(model, batch_of(step, k)).backward()
            optimizer.step()
            sizes.append((tmp_path / "ledger").stat().st_size)
    assert 0 < sizes[1] - sizes[0] < 5000


SCRIPT = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
import ledgers

dist.init_process_group("gloo")
model, mine = fully_shard(ledgers.build(dropout=0.1)), range(dist.get_rank(), 8, dist.get_world_size())
optimizer = torch.optim.AdamW(model.parameters())
for step in range(5):
    for k in mine:
        (ledgers.loss_of(model, ledgers.batch_of(step, k) + (sys.argv[1] == f"{step},{k}")) / len(mine)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
def test_a_script_that_knows_nothing_of_it_is_recorded_and_replayed(tmp_path):
    def run(count, spoilt, **environment):
        (tmp_path / "train.py").write_text(f"import os\nos.environ.update({environment})\n{SCRIPT}")
        output_of("isoshard", "run", "--reproducible", tmp_path / "train.py", spoilt, ranks=count)

    run(2, "none", ISOSHARD_LEDGER=str(tmp_path / "a"), ISOSHARD_RECHECK="2")
    run(4, "3,5", ISOSHARD_LEDGER=str(tmp_path / "b"))
    assert place_of(diverge(tmp_path / "a", tmp_path / "b")) == (3, 5, "inputs", None)
    run(1, "3,5", ISOSHARD_REPLAY=str(tmp_path / "b"))
    with pytest.raises(AssertionError, match="first differ in step 3, micro-batch 5"):
        run(1, "3,5", ISOSHARD_REPLAY=str(tmp_path / "a"))


def train_in_stages(path, schedule, spoils):
    switch_on()
    pipeline = Pipeline(schedule, shard_for_sums, 8, model_options={"dropout": 0.1})
    optimizers = [torch.optim.AdamW(module.parameters()) for module in pipeline.modules]
    with isoshard.Ledger(path, pipeline.modules):
        for step, batches in enumerate(torch.stack(feature_batches(16)).chunk(2)):
            batches[5] += spoils * step
            pipeline.step(list(batches))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def shard_for_sums(module, mesh):
    isoshard.set_gradient_reduce_sum(isoshard.fully_shard(module, mesh=mesh))


@pytest.mark.parametrize("schedule", ["1F1B", "InterleavedZeroBubble"])
def test_a_pipelines_stages_make_one_ledger(own_cluster, tmp_path, schedule):
    for name, count, spoils in [("a", 2, False), ("b", 4, False), ("c", 4, True)]:
        own_cluster.run(train_in_stages, count, path=tmp_path / name, schedule=schedule, spoils=spoils)
    assert len(Reader(tmp_path / "a")[1].by_name("terms_by_parameter")) == 16
    assert diverge(tmp_path / "a", tmp_path / "b").ok
    assert place_of(diverge(tmp_path / "a", tmp_path / "c")) == (1, 5, "inputs", None)


@pytest.mark.devices("simulated")
@pytest.mark.ranks(2)
def test_the_host_waits_for_nothing_but_an_event_of_the_step_before(tmp_path):
    model = wrap(build())
    optimizer, batch, waits = isoshard.AdamW(model.parameters()), batch_of(0, 0), []
    with isoshard.Ledger(tmp_path / "ledger", model):
        for step in range(4):
            loss_of(model, batch).backward()
            optimizer.step()
            waits.append(simulator.take_report().host_waits)
            assert rank() or not step or Reader(tmp_path / "ledger").steps == list(range(step))
    assert max(waits[2:]) <= 1
