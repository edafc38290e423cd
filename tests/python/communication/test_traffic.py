"""What is sent, what `stats` and the profiler say of it, and what `isoshard plan` foresees."""

import json
import re
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import isoshard
import reference
from checks import (
    STRATEGIES,
    assert_meets_contract,
    assert_same_bits,
    device,
    rank,
    ranks,
    relative_error,
    run_backwards,
    wrap,
)
from hosts import send_through_gloo, two_hosts
from isoshard.__main__ import main
from isoshard._tools.cli.plan import model_for, plan_for
from models import LanguageModel, token_batches
from places import ROOT
from test_meshes import awkward_loss, awkward_model, shard

CONFIG = {
    "model_type": "llama",
    "vocab_size": 53,
    "hidden_size": 14,
    "intermediate_size": 22,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
}


def planned_and_wrapped(config, folder):
    """Each strategy's plan, with a model that is wrapped by it."""
    (path := folder / f"{rank()}.json").write_text(json.dumps(config))
    plan = plan_for(model_for(str(path)), ranks(), 2 if ranks() == 4 else None, torch.float32, torch.bfloat16)
    assert len(plan.strategies) == (4 if ranks() > 2 else 3)
    for planned in plan.strategies:
        model = model_for(str(path)).to_empty(device=device())
        for tensor in [*model.parameters(), *model.buffers()]:
            nn.init.zeros_(tensor)
        shape = (ranks() // plan.shards, plan.shards) if planned.strategy == "hsdp" else (ranks(),)
        options = {
            "mesh": init_device_mesh(device(), shape),
            "mp_policy": isoshard.MixedPrecisionPolicy(torch.bfloat16),
        }
        if planned.strategy == "replicate":
            for module in [*model.model.layers, model]:
                isoshard.replicate(module, broadcast_buffers=False, **options)  # The plan is for parameters.
        else:
            isoshard.auto_shard(model, reshard_after_forward=False if planned.strategy == "zero2" else None, **options)
        yield planned, model


def bytes_written():
    """By this process, as the kernel counts them."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, 3, 4, transports=["c10d"])
def test_the_plan_and_stats_are_what_the_kernel_sees_written_to_sockets(tmp_path):
    """The two share their arithmetic, so neither can vouch for the other."""
    send_through_gloo()
    wide = CONFIG | {"hidden_size": 240, "intermediate_size": 480, "num_hidden_layers": 1}
    tokens, counts = torch.arange(53).view(1, -1), {}  # Every row of the table, so that all are sent.
    for planned, model in planned_and_wrapped(wide, tmp_path):
        for _ in range(2):  # The first step connects, and may guess wrongly what to prefetch.
            before, written = isoshard.stats(model), bytes_written()
            model(tokens).logits.sum().backward()
            after = isoshard.stats(model)
            torch.distributed.barrier()
        counted = after.gather_bytes + after.exchange_bytes - before.gather_bytes - before.exchange_bytes
        counts[planned.strategy] = bytes_written() - written, counted, planned.gather_bytes + planned.exchange_bytes
    for strategy, (written, counted, foreseen) in counts.items() if rank() == 0 else ():
        assert foreseen == counted <= written < 1.02 * counted, (strategy, counts)  # Messages have headers.


@pytest.mark.ranks(1, 2, 3, 4, transports=["shm"])
def test_the_plan_is_what_stats_and_the_tensors_then_show(tmp_path):
    for planned, model in planned_and_wrapped(CONFIG, tmp_path):
        gathered = []
        for block in model.model.layers:
            block.mlp.register_forward_hook(
                lambda *_, model=model, seen=gathered: seen.append(isoshard.stats(model).gathered_bytes)
            )
        loss = model(token_batches()[0]).logits.sum()
        before = isoshard.stats(model)
        loss.backward()
        stored = sum(getattr(parameter, "to_local", parameter.detach)().nbytes for parameter in model.parameters())
        with torch.no_grad():
            model(token_batches()[0])
        after = isoshard.stats(model)
        if rank() == 0:
            sent = after.gather_bytes - before.gather_bytes, after.exchange_bytes - before.exchange_bytes
            seen = (planned.strategy, 4 * stored, max(gathered), *sent)
            assert seen == astuple(planned)[:5], (seen, planned)


def test_the_command_plans_a_large_model_on_the_most_ranks(tmp_path, capsys):
    sizes = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = CONFIG | sizes | {"num_attention_heads": 64, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert main(["plan", str(tmp_path), "--ranks", "16384", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    stored = {row["strategy"]: row["stored"] for row in plan["strategies"]}
    assert plan["parameters"] == 70_553_706_496 == stored["replicate"] // 16 == stored["hsdp"] // 2

    for text in ("{", "[]", "{}", json.dumps(config | {"num_hidden_layers": 10**9})):
        (tmp_path / "config.json").write_text(text)
        assert main(["plan", str(tmp_path)]) == 2 and str(tmp_path) in capsys.readouterr().err


def test_the_plan_for_gpus_counts_nccls_connections_and_gathers_in_a_ring():
    def full_sharding(ranks, **options):
        model = nn.Linear(1024, 1024, bias=False, device="meta")
        return plan_for(model, ranks, None, torch.float32, torch.bfloat16, **options).strategies[2]

    on_gpus, on_cpus = full_sharding(8), full_sharding(8, is_on_gpus=False)
    assert on_gpus.total - on_cpus.total == on_gpus.connections == pytest.approx(3.28e9, rel=0.01)  # As NCCL reports.
    assert full_sharding(1).connections == 0
    # A host sends 15 of the 16 shards round the ring, and half of each rank's gradient to the other host.
    assert full_sharding(16).between_hosts == (2 << 20) * (15 / 16 + 8 / 2)
    assert full_sharding(256).between_hosts == full_sharding(256, is_on_gpus=False).between_hosts


def test_the_plan_of_stacked_experts_shrinks_with_the_ranks_and_says_when_it_cannot(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "num_hidden_layers": 5}))

    def planned(*options):
        assert main(["plan", str(tmp_path), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    fitting = planned("--ranks=1024", "--fan-in=8", "--micro-batches=4096", "--device-gib=256")
    full = fitting["strategies"][2]
    assert full["stored"] < 1.01 * 16 * fitting["parameters"] / 1024
    assert not any("shards" in warning or "tree" in warning for warning in fitting["warnings"])
    best = fitting["recommendation"]
    assert best["fits"] and best["plan"]["total"] <= 192 << 30 and best["plan"]["between_hosts"] < full["between_hosts"]
    assert best["fan_in"] == [8, 4] and best["mesh"][0] * best["mesh"][1] == 1024

    wide = planned("--ranks=16384", "--device-gib=1")
    warnings = " ".join(wide["warnings"])
    assert "times an even share" in warnings and "no reduction tree" in warnings and "do not fit" in warnings
    assert not wide["recommendation"]["fits"] and "No mesh leaves" in warnings
    assert main(["plan", str(tmp_path), "--ranks=12", "--ranks-per-host=8"]) == 2


@pytest.mark.ranks(4, transports=["shm"])
def test_auto_shard_cuts_stacked_experts_evenly():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.stacked = nn.Parameter(torch.arange(80.0).view(2, 5, 8).sin())

        def forward(self, x):
            return (self.stacked @ x).square().sum()

    batches, model = [torch.full((8,), k + 1.0).cos() for k in range(4)], isoshard.auto_shard(Experts())
    isoshard.set_gradient_reduce_sum(model)
    assert model.stacked.to_local().numel() == 20
    assert_same_bits(
        run_backwards(model, lambda model, x: model(x), batches),
        reference.gradients(Experts(), lambda model, x: model(x), batches),
    )


@pytest.mark.slow
def test_the_plan_is_within_five_percent_of_a_real_links_counters():
    with two_hosts():  # It skips where there are no namespaces.
        script = [sys.executable, ROOT / "benchmarks/between_hosts.py", "--rounds=0", "--ranks-per-host=2"]
    lines = subprocess.run(script, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    rows = [json.loads(line) for line in lines if line.startswith("{")]
    assert len(rows) == 6 and all(row["planned"] == pytest.approx(row["sent"], rel=0.05) for row in rows), rows


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, 3, transports=["c10d"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_large_table_sends_only_the_rows_that_were_touched(strategy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5003, 6), nn.Tanh())
    # The ranks touch different rows and different numbers of them, and the last owner's only sometimes.
    batches = [torch.randint(1 + 1000 * index, (3 + 5 * index,)) for index in range(6)]
    assert_meets_contract(model, strategy, lambda model, tokens: model(tokens).float().square().sum(), batches)
    assert 0 < isoshard.stats(model).exchange_bytes < model[0].weight.numel() * 4 / 20


@pytest.mark.ranks(2)
def test_small_units_share_rounds_and_a_wrong_order_is_still_refused():
    model = wrap(LanguageModel(layers=16, width=4))
    run_backwards(model, batches=token_batches(2))
    before = isoshard.stats(model)
    run_backwards(model, batches=token_batches(2))
    after = isoshard.stats(model)
    assert after.gathers - before.gathers == 2 * 17 and after.rounds - before.rounds < 12
    assert after.seconds_waiting > before.seconds_waiting and after.peak_buffer_bytes > 0

    if rank() == 1:
        blocks = [model.blocks[index] for index in (0, 2, 1, *range(3, 16))]
        model.run_blocks = nn.Sequential(*blocks).forward
    with pytest.raises(
        RuntimeError, match="Rank 0 is gathering unit 'blocks.1' .* rank 1 is gathering unit 'blocks.2'"
    ):
        run_backwards(model, batches=token_batches(2))


@pytest.mark.ranks(2, transports=["shm"])
def test_a_profile_names_each_phase_and_unit():
    model = wrap(LanguageModel())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_backwards(model, batches=token_batches(2))
    phases = ["gather (blocks.1)", "exchange (blocks.1)", "fold (blocks.1)", "round", "wait"]
    assert {f"isoshard::{phase}" for phase in phases} <= {event.name for event in profile.events()}


def _sum_natively(strategy):
    model, batches = awkward_model(), list(enumerate(token_batches(8)))
    model.blocks[0].up.float()
    expected = reference.gradients(model, awkward_loss, batches, ranks(), ranks(), dtype=torch.bfloat16)
    if strategy == "hsdp":
        shard(model, mesh=init_device_mesh(device(), (2, 2)), mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16))
    else:
        wrap(model, strategy, mean=True)
    gradients = run_backwards(model, awkward_loss, batches)
    assert isoshard.stats(model).transport == "c10d"
    if ranks() == 2:  # Two terms have one sum.
        return assert_same_bits(gradients, expected)
    assert max(relative_error(gradients[name], expected[name]) for name in expected) < 1e-6


@pytest.mark.parametrize(("strategy", "count"), [("full", 2), ("replicate", 2), ("full", 4), ("hsdp", 4)])
def test_the_native_reduction_is_right_to_fp32_rounding(cluster, strategy, count):
    cluster.run(_sum_natively, count, environment={"ISOSHARD_REDUCTION": "native"}, strategy=strategy)
