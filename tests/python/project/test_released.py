"""The last release's guides and examples, from git's history, run unchanged on today's code."""

import re
import subprocess
import sys

import pytest

import hub_models
from cpp_example import build_example
from guides import follow_offline
from places import ROOT

pytestmark = pytest.mark.slow

RELEASE = "7ffcd1b"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "docs", "examples"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture
def run(released, tmp_path):
    def run(program, *options, ranks=None):
        launcher = [*TORCHRUN, f"--nproc-per-node={ranks}"] if ranks else [sys.executable]
        command = [*launcher, *([released / "examples" / program] if program else []), *options]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)

    return run


@pytest.mark.parametrize("name", ["finetuning", "reproducible-run", "several-hosts", "switching", "two-runs-differ"])
def test_a_guide(released, name, tmp_path):
    follow_offline(released / f"docs/guides/{name}.md", tmp_path)


def test_the_demo_and_a_resumed_run_end_with_one_hash(run):
    demo = run("demo.py", "--steps=10")
    run("train.py", "--steps=10", "--checkpoint=run", "--stop-after=5")
    resumed = run("train.py", "--steps=10", "--checkpoint=run", "--resume", ranks=3)
    first, *others = re.findall(r"Weights: (\w+)", demo + resumed)
    assert others == [first] * 2


def test_the_mixture_of_experts_learns(run):
    first, *_, last = map(float, re.findall(r"loss (\S+)", run("train_moe.py", "--steps=21", ranks=2)))
    assert last < first - 1


def test_the_embedding_mismatch_shows(run):
    output = run("embedding_mismatch.py", "--modes", "eager", ranks=2)
    assert float(re.search(r"stock FSDP2, bf16 +\S+ +([\d.]+)", output)[1]) > 5


def test_fine_tuning_resumes(run, tmp_path):
    options = [f"--model={hub_models.publish(tmp_path / 'base')}", "--length=8", "--save-every=2", "--lora"]
    run("finetune.py", *options, "--steps=2", ranks=2)
    assert "Resuming at step 2 on 1 rank" in run("finetune.py", *options, "--steps=4")


def test_an_adapter_loads_in_stock_peft(run, tmp_path):
    base = hub_models.publish(tmp_path / "base", "gpt2")
    assert "Loaded in stock PEFT" in run("finetune_lora.py", f"--model={base}", "--length=7", "--steps=3", ranks=2)


def test_the_cpp_example_ends_with_one_hash(released, run, tmp_path):
    command = ["--no-python", build_example(released / "examples/cpp", tmp_path), ROOT / "LICENSE", "--steps", "4"]
    one, two = (re.findall(r"weights (\w+)", run(None, *command, ranks=ranks)) for ranks in (1, 2))
    assert one == two != []
