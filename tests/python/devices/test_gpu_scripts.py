"""Unchanged scripts under the switch, over NCCL. Each rank stands for a host, so one GPU serves them all."""

import pytest

from scripts import having_imported
from unchanged_scripts import Script

pytestmark = pytest.mark.devices("cuda")


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    pytest.importorskip("accelerate"), pytest.importorskip("lightning")
    modules = "transformers.trainer", "transformers.models.llama.modeling_llama", "lightning"
    with having_imported(*modules, shares_a_gpu=True) as run:
        yield lambda name, *options: Script(run, name, tmp_path_factory.mktemp(name), "--gpu", *options)


def test_ddp_gives_one_result_on_any_gpus_and_after_a_resume(script):
    script("with_ddp").assert_one_result([1, 4], [("epoch-1", 2)])


@pytest.mark.parametrize("option", ["--fp16", "--compile"])
def test_so_it_does_with_a_loss_scaler_and_compiled(script, option):
    script("with_ddp", option).assert_one_result([1, 2])


@pytest.mark.parametrize("options", [[], ["--ddp"]], ids=["fsdp", "ddp"])
def test_trainer_gives_one_result_on_any_gpus_and_after_a_resume(script, options):
    script("with_trainer", "--bf16", *options).assert_one_result([2, 1], [("checkpoint-3", 3)])


def test_lightning_gives_one_result_on_any_gpus_and_after_a_resume(script):
    script("with_lightning").assert_one_result([2, 1], [("step=1.ckpt", 3)])


def test_accelerate_gives_one_result_on_any_gpus_and_after_a_resume(script):
    script("with_accelerate").assert_one_result([2, 1], [("checkpoint-3", 3)])
