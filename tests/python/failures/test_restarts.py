"""examples/train.py under torchrun's elastic agents, losing first a rank and then a host."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hosts import free_port
from places import ROOT
from scripts import output_of

TRAIN = [str(ROOT / "examples/train.py"), "--steps=24"]


def children_of(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


@pytest.mark.slow
def test_a_job_that_restarts_on_fewer_ranks_ends_with_the_hash_of_an_undisturbed_one(tmp_path):
    port, undisturbed = free_port(), output_of(*TRAIN)
    log, checkpoint, chance = tmp_path / "log", tmp_path / "checkpoint", random.Random(0)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ISOSHARD_TIMEOUT": "60"}

    def start_agent(ranks, is_host):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", f"--nproc-per-node={ranks}"]
        torchrun += ["--max-restarts=5", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
        settings = f"is_host={is_host},last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=4"
        torchrun += ["--local-addr=127.0.0.1", f"--rdzv-conf={settings}"]
        with log.open("a") as output:
            command = [
                *torchrun,
                "-m",
                "isoshard",
                "run",
                *TRAIN,
                f"--checkpoint={checkpoint}",
                "--resume",
                "--save-every=2",
            ]
            return subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    def await_a_save_by_three_ranks(restarts):
        """Then a little more, so that the kill falls anywhere in a step or a save."""
        deadline, before = time.monotonic() + 200, set(checkpoint.glob("__2_*"))
        while not set(checkpoint.glob("__2_*")) - before or log.read_text().count("Resuming") < restarts:
            assert time.monotonic() < deadline and agents[0].poll() is None, log.read_text()[-3000:]
            time.sleep(0.02)
        time.sleep(chance.uniform(0.1, 0.4))

    agents = [start_agent(1, True), start_agent(2, False)]
    try:
        await_a_save_by_three_ranks(restarts=0)
        os.kill(chance.choice(children_of(agents[1])), signal.SIGKILL)
        await_a_save_by_three_ranks(restarts=1)
        for pid in [*children_of(agents[1]), agents[1].pid][::-1]:
            os.kill(pid, signal.SIGKILL)
        assert agents[0].wait(300) == 0, log.read_text()[-3000:]
    finally:
        for agent in agents:
            for pid in [*children_of(agent), agent.pid] if agent.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            agent.wait()
    output = log.read_text()
    assert "connectFullMesh" not in output
    assert re.findall(r"Resuming at step \d+ on (\d) ranks", output)[-2:] == ["3", "1"]
    assert re.findall(r"Weights: (\w+)", output) == re.findall(r"Weights: (\w+)", undisturbed) != []
