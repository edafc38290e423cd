"""What the first run on an accelerator meets: the kernels' check, placement, `doctor` and the examples."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import corpus
import isoshard
import simulator
from checks import assert_same_bits, device, rank, weights_of, whole_through_the_host
from cluster import Cluster
from isoshard._tools.cli.doctor import examine
from models import LanguageModel, Perceptron, feature_batches, square_loss
from on_devices import assert_trains_as_plain, on_the_simulator, shard, steady_step
from scripts import output_of

pytestmark = pytest.mark.devices(simulator.DEVICE, "cuda")


def weights_and_launches():
    model = shard(LanguageModel(layers=1, width=8), {})
    before = isoshard.stats(model).launches
    steady_step(model, max_norm=0.1)()
    return weights_of(model), isoshard.stats(model).launches - before


@pytest.mark.ranks(1, 3)
def test_the_kernels_are_used_and_give_atens_bits():
    ours, launches = weights_and_launches()
    os.environ["ISOSHARD_KERNELS"] = "aten"
    atens, none = weights_and_launches()
    assert launches > none == 0
    assert_same_bits(ours, atens)
    assert_trains_as_plain(lambda: LanguageModel(layers=1, width=8), {})


@pytest.mark.ranks(1)
def test_an_unknown_choice_of_kernels_is_refused():
    os.environ["ISOSHARD_KERNELS"] = "triton"
    with pytest.raises(RuntimeError, match="ISOSHARD_KERNELS is 'triton'. Use auto or aten"):
        weights_and_launches()


def train_with_a_faulty_kernel(log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)  # The warning is in torch's own log.
    assert_trains_as_plain(lambda: LanguageModel(layers=1, width=8), {})
    assert weights_and_launches()[1] == 0
    assert {check.name: check.status for check in examine(None)[0]}["isoshard's kernels"] == "unsupported"


@on_the_simulator
def test_a_kernel_that_gives_other_bits_gets_one_warning_and_is_not_used(tmp_path):
    fresh = Cluster(simulator.DEVICE)  # A process checks its kernels once.
    try:
        fresh.run(train_with_a_faulty_kernel, 1, environment={"SIMULATOR_SKIPS": "Fold"}, log=tmp_path / "log")
    finally:
        fresh.stop()
    assert (tmp_path / "log").read_text().count("the kernel for 'fold' gave other bits than ATen") == 1


@pytest.mark.ranks(2)
def test_replicate_leaves_a_model_on_its_device():
    if device() == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    other = torch.device(device(), (torch.accelerator.current_device_index() + 1) % torch.accelerator.device_count())
    model = isoshard.replicate(Perceptron(seed=rank()).to(other))
    square_loss(model, feature_batches(2)[rank()].to(other)).backward()
    assert {tensor.device for p in model.parameters() for tensor in (p, p.grad)} == {other}
    assert_same_bits(weights_of(model), weights_of(Perceptron(seed=0)))

    split = Perceptron()
    split.blocks[0].to(other)
    with pytest.raises(ValueError, match="has parameters on .*:. and .*:.. Move it to one device"):
        isoshard.replicate(split)


@pytest.mark.ranks(4)
def test_replicate_sends_the_first_ranks_values_in_one_broadcast():
    isoshard.replicate(Perceptron())  # The ranks meet.
    model = Perceptron(seed=rank())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        isoshard.replicate(model)
    collectives = {event.name for event in profile.events() if event.name.startswith("c10d::")}
    assert collectives == {"c10d::broadcast_"} and isoshard.stats(model).transfers == 2
    assert_same_bits(weights_of(model), weights_of(Perceptron(seed=0)))


@pytest.mark.ranks(1, 2)
def test_doctor_says_ok_only_of_what_it_tried():
    checks = {check.name: check for check in examine(None)[0]}
    assert [check for check in checks.values() if check.status == "wrong" and "PreMulSum" not in check.name] == []
    assert checks["isoshard's kernels"].status == checks["deterministic backward"].status == "ok"
    sent = "ok" if dist.get_world_size() > 1 else "untried"
    assert checks["SUM in bf16"].status == checks["isoshard over c10d in bf16"].status == sent
    if device() == simulator.DEVICE:
        assert checks["accelerators"].status == "untried" and "1 of 2" in checks["accelerators"].detail


@on_the_simulator
@pytest.mark.ranks(2)
def test_doctor_checks_the_deterministic_switches():
    def status_of(name):
        return next(check.status for check in examine(None)[0] if check.name == name)

    try:
        for is_on, only_warns, expected in [(False, False, "note"), (True, True, "note"), (True, False, "ok")]:
            torch.use_deterministic_algorithms(is_on or rank() == 0, warn_only=only_warns)
            assert status_of("deterministic switches") == expected
            assert torch.is_deterministic_algorithms_warn_only_enabled() == only_warns
    finally:
        torch.use_deterministic_algorithms(False)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = [":16:8", ":4096:8"][rank()]
    assert status_of("CUBLAS_WORKSPACE_CONFIG") == "wrong"


@on_the_simulator
def test_the_examples_use_the_accelerator(tmp_path):
    def run(example, *options, ranks=None):
        path = Path(corpus.__file__).with_name(example)
        launcher = tmp_path / "launch.py"
        launcher.write_text(
            f"import runpy, simulator\nsimulator.load()\nrunpy.run_path({str(path)!r}, run_name='__main__')"
        )
        return output_of(launcher, *options, ranks=ranks)

    outputs = run("train.py", "--steps=2", ranks=2) + run("train.py", "--steps=2", "--strategy=replicate")
    assert outputs.count(f"tokens/s on {simulator.DEVICE}") == 2
    assert len(set(re.findall(r"Weights: (\w+)", outputs))) == 1
    assert "step   1" in run("train_moe.py", "--steps=2", ranks=2)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_the_tests_own_gather_for_gloo_gives_the_whole_tensor():
    assert torch.equal(whole_through_the_host(shard(LanguageModel(), {}).head.weight), LanguageModel().head.weight)
