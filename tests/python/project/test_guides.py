"""Follows each guide. tests/installs/ does so after a pip install, with the real model from the hub."""

import os
import re
import sys
from pathlib import Path

import pytest

import hub_models
import simulator
from guides import GUIDES, follow
from scripts import output_of


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory):
    """The guides start dozens of interpreters, and each would spend half its life collecting among torch's modules."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import atexit, gc\ngc.disable()\natexit.register(gc.freeze)\n")
    return str(folder)


@pytest.mark.parametrize("name", GUIDES)
@pytest.mark.sampled(4)
def test_a_guide_works_when_it_is_followed_to_the_letter(name, tmp_path, quick_start):
    # A folder of that name comes before the hub.
    hub_models.publish(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "PYTHONPATH": quick_start, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    follow(name, tmp_path, os.environ | variables, installs=False)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["switching", "several-hosts", "finetuning"])
def test_a_guides_script_runs_on_an_accelerator_with_deterministic_operators(name, tmp_path):
    hub_models.publish(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    code = re.search(r"```python\n(.*?)```", GUIDES[name].read_text(), re.DOTALL)[1]
    assert code.count('"cpu", "gloo"') == 1
    start = f"import os, simulator, torch\nos.chdir({str(tmp_path)!r})\nsimulator.load()\n"
    start += "torch.use_deterministic_algorithms(True)\n"
    (tmp_path / "train.py").write_text(
        start + code.replace('"cpu", "gloo"', f'"{simulator.DEVICE}", "cpu:gloo,{simulator.DEVICE}:gloo"')
    )
    output_of(tmp_path / "train.py", "run", 1, ranks=2)
    assert list((tmp_path / "run").rglob("*.distcp"))
