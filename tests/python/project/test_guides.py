"""Follows each guide. tests/installs/ does so after a pip install, with the real model from the hub."""

import os
import sys
from pathlib import Path

import pytest

import hub_models
from guides import GUIDES, follow


@pytest.fixture(scope="module")
def quick_start(tmp_path_factory):
    """The guides start dozens of interpreters, and each would spend half its life collecting among torch's modules."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import atexit, gc\ngc.disable()\natexit.register(gc.freeze)\n")
    return str(folder)


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_works_when_it_is_followed_to_the_letter(name, tmp_path, quick_start):
    # A folder of that name comes before the hub.
    hub_models.publish(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "PYTHONPATH": quick_start, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    follow(name, tmp_path, os.environ | variables, installs=False)
