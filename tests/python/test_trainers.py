"""`isoshard run` on a script that was written for FSDP2."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from checks import assert_same_bits

SCRIPT = Path(__file__).with_name("trainer_script.py")


def test_accelerate_and_trainer_give_the_weights_that_they_give_on_fsdp2(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    for name, switch in {"stock": [], "ours": ["-m", "isoshard", "run"]}.items():
        (tmp_path / name).mkdir()
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        subprocess.run([*launch, *switch, SCRIPT, tmp_path / name], env=environment, check=True, timeout=300)
    for trainer in ("accelerate", "trainer"):
        stock, ours = (torch.load(tmp_path / name / f"{trainer}.pt") for name in ("stock", "ours"))
        assert stock["class"].startswith("torch") and ours["class"].startswith("isoshard")
        assert_same_bits(ours["weights"], stock["weights"])
