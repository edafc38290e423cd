"""Trainers under `isoshard run --reproducible`, with scripts that know nothing of it. tests/stacks has more of them."""

import json
from fnmatch import fnmatchcase

import pytest
import torch
from safetensors.torch import load_file

from checks import assert_same_bits
from isoshard.__main__ import main
from isoshard._torch.patches import PATCHES
from ledgers import diverge
from places import DATA, SUPPORT
from scripts import having_imported
from unchanged_scripts import Script


@pytest.fixture(scope="module")
def output_of():
    with having_imported("transformers.trainer", "transformers.models.llama.modeling_llama", "lightning") as run:
        yield run


def test_trainer_gives_one_result_on_any_ranks_and_after_a_resume(output_of, tmp_path):
    Script(output_of, "with_trainer", tmp_path, "--bf16").assert_one_result([2, 3, 4], [("checkpoint-3", 3)])


@pytest.mark.parametrize("name", ["with_trainer", "with_lightning"])
@pytest.mark.sampled(2)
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
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    for span in ("current", "total"):  # It counted the batches of one of two ranks.
        progress[span] = {stage: count - 6 for stage, count in progress[span].items()}
    torch.save(checkpoint, first["folder"] / "step=1.ckpt" / "meta.pt")
    assert_same_bits(script.run(3, "--resume", first["folder"] / "step=1.ckpt")["weights"], first["weights"])


def test_accelerate_gives_one_result_on_any_ranks(output_of, tmp_path):
    Script(output_of, "with_accelerate", tmp_path).assert_one_result([None, 3])


@pytest.mark.parametrize("options", [[], pytest.param(["--fp16"], marks=pytest.mark.slow)])
def test_ddp_gives_one_result_on_any_ranks_and_after_a_resume(output_of, tmp_path, options):
    Script(output_of, "with_ddp", tmp_path, *options).assert_one_result([1, 4], [("epoch-1", 2)])


# As a newer trainer might: it keeps the function, and goes round it.
GOING_ROUND = """
import inspect, runpy, sys
import accelerate.accelerator, lightning, torch, transformers
owner, name = {owner}, "{name}"
setattr(owner, name, inspect.unwrap(getattr(owner, name)))
sys.path.insert(0, "{script.parent}")
runpy.run_path("{script}", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("script", "target"),
    [
        ("with_trainer", "transformers.Trainer._inner_training_loop"),
        ("with_trainer", "accelerate.accelerator.prepare_data_loader"),
        ("with_accelerate", "torch.autograd.backward"),
        ("with_lightning", "lightning.pytorch.loops._TrainingEpochLoop.on_run_start"),
    ],
)
def test_a_patch_that_is_never_called_stops_the_run(output_of, tmp_path, script, target):
    owner, _, name = target.rpartition(".")
    code = GOING_ROUND.format(owner=owner, name=name, script=SUPPORT / "unchanged" / f"{script}.py")
    (tmp_path / "train.py").write_text(code)
    with pytest.raises(AssertionError, match=rf"isoshard: this run has not called \w+\.{name}, .* is tested with"):
        output_of("isoshard", "run", "--reproducible", tmp_path / "train.py", tmp_path / "run", ranks=1)


GOING_ROUND_TORCH = """
import inspect, torch, torch.distributed.pipelining as pipelining, isoshard
from torch._dynamo.variables import builder
owner, name = {owner}, "{name}"
setattr(owner, name, inspect.unwrap(getattr(owner, name)))
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = isoshard.fully_shard(torch.nn.Linear(2, 2))
stage = pipelining.PipelineStage(model, 0, 1, torch.device("cpu"))
loss_of = torch.compile(lambda output, target: (output - target).square().sum(), backend="eager")
try:
    pipelining.ScheduleGPipe(stage, 2, loss_of).step(torch.ones(2, 2), target=torch.ones(2, 2))
    torch.optim.SGD(model.parameters()).step()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("builder._automatic_dynamic", "has not called builder._automatic_dynamic"),
        ("pipelining.stage._PipelineStageBase.forward_one_chunk", "has not called _PipelineStageBase.forward_one"),
        ("pipelining.schedules.PipelineScheduleSingle.step", "outside the step of a schedule"),
    ],
)
def test_so_does_a_patch_of_the_compiler_or_of_pipelines(output_of, tmp_path, target, message):
    owner, _, name = target.rpartition(".")
    (tmp_path / "train.py").write_text(GOING_ROUND_TORCH.format(owner=owner, name=name))
    assert message in output_of("isoshard", "run", "--reproducible", tmp_path / "train.py")


PATCHING_EVERYTHING = """
import sys, torch, torch.distributed.pipelining, accelerate, lightning, transformers.trainer, isoshard
from isoshard._torch import patching
from isoshard._training.fetching import SeededBatch
model = isoshard.fully_shard(torch.nn.Linear(2, 2, device="meta"))
isoshard.initialize(model.to_empty(device="cpu"), seed=0)
model.set_requires_gradient_sync(False)
isoshard.Ledger(sys.argv[1], model).close(), SeededBatch([], 0), model(torch.ones(2))
print("patched", *patching.installed)
"""


def test_the_table_of_patches_has_every_one(output_of, tmp_path):
    (tmp_path / "all.py").write_text(PATCHING_EVERYTHING)
    output = output_of("isoshard", "run", "--reproducible", tmp_path / "all.py", tmp_path / "ledger")
    installed, listed = (
        output.partition("patched")[2].split(),
        [
            t
            for patch in PATCHES
            if patch.when != "isoshard check" and patch.library != "torchtitan"
            for t in patch.targets.replace("<fill>", "*").split()
        ],
    )
    assert [name for name in installed if not any(fnmatchcase(name, pattern) for pattern in listed)] == []
    # These are no attributes of a class or a module.
    others = {"aten._foreach_*", "aten._fused_*", "fully_shard.state", "*.replicate", "_to_dlpack"}
    assert {pattern for pattern in listed if not any(fnmatchcase(name, pattern) for name in installed)} <= others
