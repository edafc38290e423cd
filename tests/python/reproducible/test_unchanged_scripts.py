"""Trainers under `isoshard run --reproducible`, with scripts that know nothing of it. tests/stacks has more of them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from checks import assert_same_bits
from isoshard.__main__ import main
from ledgers import diverge
from places import DATA
from scripts import having_imported
from unchanged_scripts import Script


@pytest.fixture(scope="module")
def output_of():
    with having_imported("transformers.trainer", "transformers.models.llama.modeling_llama", "lightning") as run:
        yield run


def test_trainer_gives_one_result_on_any_ranks_and_after_a_resume(output_of, tmp_path):
    Script(output_of, "with_trainer", tmp_path, "--bf16").assert_one_result([2, 3, 4], [("checkpoint-3", 3)])


@pytest.mark.parametrize("name", ["with_trainer", "with_lightning"])
def test_a_trainers_ledger_is_the_same_on_any_ranks(output_of, tmp_path, name):
    for ranks in (2, 3):
        Script(output_of, name, tmp_path, "--ledger", tmp_path / str(ranks)).run(ranks)
    found = diverge(tmp_path / "2", tmp_path / "3")
    assert found.ok and found.steps_compared == 4, found.text()


@pytest.mark.parametrize("options", [[], ["--sharded-saves"]])
def test_a_trainers_checkpoint_can_be_exported(output_of, tmp_path, options):
    run = Script(output_of, "with_trainer", tmp_path, "--steps=1", *options).run(2)
    assert (run["folder"] / "checkpoint-1/pytorch_model_fsdp_0").exists() == bool(options)
    assert main(["export", str(run["folder"] / "checkpoint-1"), str(tmp_path / "out")]) == 0
    exported = load_file(tmp_path / "out/model.safetensors")
    assert_same_bits({"lm_head.weight": exported["model.embed_tokens.weight"]} | exported, run["weights"])


def test_trainers_gradients_and_logged_losses_have_one_plain_processs_scale(output_of, tmp_path):
    ours, stock = Script(output_of, "with_trainer", tmp_path).assert_updates_are_stocks(3)
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-4)


def test_lightning_gives_one_result_on_any_ranks_and_after_a_resume(output_of, tmp_path):
    script = Script(output_of, "with_lightning", tmp_path)
    first = script.assert_one_result([2, 3, 4])
    # The resume is from what version 1 wrote.
    checkpoint = torch.load(first["folder"] / "step=1.ckpt" / "meta.pt", weights_only=False)
    checkpoint["isoshard_data"] = json.loads((DATA / "reproducible-v1.json").read_text())["isoshard_data"]
    torch.save(checkpoint, first["folder"] / "step=1.ckpt" / "meta.pt")
    assert_same_bits(script.run(3, "--resume", first["folder"] / "step=1.ckpt")["weights"], first["weights"])


def test_accelerate_gives_one_result_on_any_ranks(output_of, tmp_path):
    Script(output_of, "with_accelerate", tmp_path).assert_one_result([None, 3])
