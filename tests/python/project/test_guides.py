"""Follows each guide. tests/installs/ does so after a pip install, with the real model from the hub."""

import os
import sys
from pathlib import Path

import pytest

import hub_models
from guides import GUIDES, follow


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_works_when_it_is_followed_to_the_letter(name, tmp_path):
    # A folder of that name comes before the hub.
    hub_models.publish(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    follow(name, tmp_path, environment, installs=False)
