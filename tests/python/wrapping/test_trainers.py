"""`isoshard run` on a script that was written for FSDP2."""

import os
import subprocess
import sys

import torch

from checks import assert_same_bits
from places import SUPPORT
from scripts import output_of

SCRIPT = SUPPORT / "trainer_script.py"


def test_accelerate_and_trainer_give_the_weights_that_they_give_on_fsdp2(tmp_path):
    for name in ("stock", "ours"):
        (tmp_path / name).mkdir()
    output_of(SCRIPT, tmp_path / "stock", ranks=2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    command = [*torchrun, "--nproc-per-node=2", "-m", "isoshard", "run", SCRIPT, tmp_path / "ours"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    for trainer in ("accelerate", "trainer"):
        stock, ours = (torch.load(tmp_path / name / f"{trainer}.pt") for name in ("stock", "ours"))
        assert stock["class"].startswith("torch") and ours["class"].startswith("isoshard")
        assert_same_bits(ours["weights"], stock["weights"])
