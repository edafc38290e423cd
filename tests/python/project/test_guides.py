"""Follows each guide. tests/installs/ does so after a pip install, with the real model from the hub."""

import re

import pytest

import hub_models
import simulator
from guides import GUIDES, follow_offline
from scripts import output_of


@pytest.mark.parametrize("name", GUIDES)
@pytest.mark.sampled(4)
def test_a_guide_works_when_it_is_followed_to_the_letter(name, tmp_path):
    follow_offline(GUIDES[name], tmp_path)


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
