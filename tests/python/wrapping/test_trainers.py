"""`isoshard run` on a script that was written for FSDP2."""

import pytest
import torch

from checks import assert_same_bits
from isoshard.__main__ import main
from places import SUPPORT
from scripts import output_of, through_torchrun

SCRIPT = SUPPORT / "trainer_script.py"
WRAPS = "model = torch.distributed.fsdp.fully_shard(torch.nn.Linear(2, 2))"


@pytest.mark.slow
def test_accelerate_and_trainer_give_the_weights_that_they_give_on_fsdp2(tmp_path):
    for name in ("stock", "ours"):
        (tmp_path / name).mkdir()
    output_of(SCRIPT, tmp_path / "stock", "--force", ranks=2)
    through_torchrun("isoshard", "run", SCRIPT, tmp_path / "ours", ranks=2)
    for trainer in ("accelerate", "trainer"):
        stock, ours = (torch.load(tmp_path / name / f"{trainer}.pt") for name in ("stock", "ours"))
        assert stock["class"].startswith("torch") and ours["class"].startswith("isoshard")
        assert_same_bits(ours["weights"], stock["weights"])


@pytest.mark.parametrize("ending", ["", "raise SystemExit"])
def test_a_script_that_wraps_nothing_is_told_so(tmp_path, ending):
    script = tmp_path / "plain.py"
    script.write_text(f"import sys\nsys.stderr = sys.stdout\n{ending}")
    assert "plain.py ended with nothing wrapped" in output_of("isoshard", "run", script)
    script.write_text(f"import sys, torch\nsys.stderr = sys.stdout\n{WRAPS}\n{ending}")
    assert output_of("isoshard", "run", script) == ""


def test_a_module_runs_with_its_own_options():
    assert output_of("isoshard", "run", "-m", "calendar", "-m", "1", "2001").split()[:2] == ["2001", "January"]


def test_a_script_that_imported_fully_shard_first_gets_ours_too(tmp_path):
    (tmp_path / "early.py").write_text(
        "import isoshard\nfrom torch.distributed.fsdp import fully_shard\n"
        "isoshard.replace_fsdp2()\nprint(fully_shard is isoshard.fully_shard)"
    )
    assert output_of(tmp_path / "early.py") == "True\n"


def test_the_command_hands_on_its_seed_and_its_tree(tmp_path, capsys):
    script = tmp_path / "seeded.py"
    script.write_text(
        f"import torch\n{WRAPS}\nprint(torch.initial_seed(), model._isoshard_unit.core.reduction_tree().fan_in)"
    )
    assert output_of("isoshard", "run", "--reproducible", "--seed=7", "--fan-in=2,3", script) == "7 (2, 3)\n"
    with pytest.raises(SystemExit):
        main(["run", "--seed=7", str(script)])
    assert "need --reproducible" in capsys.readouterr().err
