"""examples/finetune.py, from a model's folder to an export."""

import pytest
import torch
from safetensors.torch import load_file

import hub_models
from checks import assert_same_bits
from isoshard.__main__ import main
from places import ROOT
from scripts import having_imported


@pytest.fixture(scope="module")
def output_of():
    with having_imported("peft", "transformers.models.llama.modeling_llama") as output_of:
        yield output_of


@pytest.mark.parametrize("options", [[], ["--lora"]])
@pytest.mark.sampled(2)
def test_stopped_on_two_ranks_and_resumed_on_three_it_exports_the_undisturbed_weights(output_of, tmp_path, options):
    def run(name, steps, ranks):
        given = [f"--model={base}", f"--checkpoints={tmp_path / name}", "--length=8", "--save-every=2", *options]
        return output_of(ROOT / "examples/finetune.py", *given, f"--steps={steps}", ranks=ranks)

    def weights_from(name):
        assert main(["export", str(tmp_path / name), str(tmp_path / f"{name}-out"), *["--merge"] * len(options)]) == 0
        return load_file(tmp_path / f"{name}-out/model.safetensors")

    base = hub_models.publish(tmp_path / "base")
    run("undisturbed", 6, ranks=None)
    run("resumed", 3, ranks=2)
    assert "Resuming at step 3 on 3 ranks" in run("resumed", 6, ranks=3)
    assert_same_bits(weights := weights_from("resumed"), weights_from("undisturbed"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(weights[name], load_file(base / "model.safetensors")[name])
