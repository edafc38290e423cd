"""Each trainer under `isoshard run --reproducible`, in the ways that CI has no time for."""

import os
import subprocess
import sys

import pytest
import torch

from checks import assert_same_bits
from places import SUPPORT
from unchanged_scripts import Script


@pytest.mark.parametrize("options", ["", "--dpo", "--bf16", "--dpo --ddp", "--kto", "--reward"])
def test_trl_gives_one_result_on_any_ranks_and_after_a_resume(output_of, tmp_path, options):
    Script(output_of, "with_trl", tmp_path, *options.split()).assert_one_result([2, 3, 4, None], [("checkpoint-3", 3)])


@pytest.mark.parametrize("options", ["", "--kto"])
def test_trl_logs_what_it_logs_on_one_rank(output_of, tmp_path, options):
    script = Script(output_of, "with_trl", tmp_path, *options.split())
    command = "isoshard", "run", "--reproducible", "--micro-batches=5"
    one, three = (script.run(ranks, command=command)["logs"] for ranks in (1, 3))
    for expected, logged in zip(one, three, strict=True):
        assert logged.pop("loss", 0) == pytest.approx(expected.pop("loss", 0))  # Trainer adds that up on each rank.
        names = [name for name in expected if not name.endswith(("runtime", "per_second"))]
        assert [logged[name] for name in names] == [expected[name] for name in names] and len(names) > 4


def test_grpo_runs_on_one_rank_and_stops_on_more(output_of, tmp_path):
    (script := Script(output_of, "with_trl", tmp_path, "--grpo", "--ddp", "--steps=1")).run(1)
    with pytest.raises(AssertionError, match="GRPOTrainer generates for all of a rank's micro-batches"):
        script.run(2)


@pytest.mark.parametrize("options", ["", "--ddp", "--stream", "--mean-loss"])
def test_trainer_does(output_of, tmp_path, options):
    script = Script(output_of, "with_trainer", tmp_path, *options.split())
    script.assert_one_result([2, 3, 4, None], [("checkpoint-3", 3), ("checkpoint-3", None)])


@pytest.mark.parametrize("options", ["", "--ddp"])
def test_accelerate_does(output_of, tmp_path, options):
    script = Script(output_of, "with_accelerate", tmp_path, *options.split())
    script.assert_one_result([3, 2, 4, None], [("checkpoint-3", 2)])


@pytest.mark.parametrize("options", ["", "--ddp", "--workers", "--stream"])
def test_lightning_does_from_the_middle_and_the_end_of_an_epoch(output_of, tmp_path, options):
    script = Script(output_of, "with_lightning", tmp_path, *options.split())
    script.assert_one_result([2, 3, 4, 1], [("step=1.ckpt", 4), ("step=2.ckpt", 3), ("step=3.ckpt", 1)])


@pytest.mark.parametrize("steps", [1, 2])
def test_lightning_goes_on_from_a_run_that_max_steps_ended(output_of, tmp_path, steps):
    script = Script(output_of, "with_lightning", tmp_path)
    saved = script.run(2, "--steps", steps)["folder"] / "end.ckpt"
    assert_same_bits(script.run(3, "--resume", saved)["weights"], script.run(2)["weights"])


def test_a_stream_that_the_script_has_divided_is_refused(output_of, tmp_path):
    with pytest.raises(AssertionError, match="give every rank the whole dataset"):
        Script(output_of, "with_lightning", tmp_path).run(2, "--stream", "--divided")


def test_the_ranks_that_lightning_starts_have_the_switch_too(output_of, tmp_path):
    command = [sys.executable, "-m", "isoshard", "run", "--reproducible", SUPPORT / "unchanged" / "with_lightning.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RANKS_TO_START": "2"}
    subprocess.run([*command, tmp_path / "own"], env=environment, check=True, timeout=300)
    expected = Script(output_of, "with_lightning", tmp_path).run(3)["weights"]
    assert_same_bits(torch.load(tmp_path / "own" / "result.pt")["weights"], expected)


@pytest.mark.parametrize(
    ("name", "options", "stock_ranks"),
    [
        ("with_trainer", "--mean-loss", None),
        ("with_trainer", "--stream", None),
        ("with_trl", "", None),
        ("with_trl", "--dpo", None),
        ("with_accelerate", "--samples 48", None),
        ("with_lightning", "--samples 24", 3),
    ],
)
def test_updates_have_the_size_that_they_have_without_isoshard(output_of, tmp_path, name, options, stock_ranks):
    Script(output_of, name, tmp_path).assert_updates_are_stocks(3, *options.split(), stock_ranks=stock_ranks)
