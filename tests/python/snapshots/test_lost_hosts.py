"""Real faults under stock torchrun. Every job must end with the hash of a run on one rank that had none."""

import contextlib
import os
import random
import re
import signal

import pytest

from elastic import SCRIPT, SWITCH, Job
from hosts import hosts_on_a_bridge
from scripts import output_of

POINTS = {
    "step": ["backward", "update"],
    "snapshot": ["cut", "write", "require_intact", "spread", "write_privately"],
    "recovery": ["start", "_lock", "_intact_data_files", "read_and_check", "carry_out"],
}
# Without it, torchrun takes no host that joins.
FOR_JOINING = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def undisturbed(folder, steps):
    return set(re.findall(r"^hash (\w+)", output_of("isoshard", *SWITCH, SCRIPT, folder, steps, ranks=1), re.MULTILINE))


@contextlib.contextmanager
def running(folder, ranks, steps, environment=FOR_JOINING):
    expected = undisturbed(folder, steps)
    with (
        hosts_on_a_bridge(len(ranks)) as (prefixes, plug),
        contextlib.closing(Job(folder, prefixes, ranks, steps, environment)) as job,
    ):
        for host in range(len(ranks)):
            job.start(host)
        job.wait_for_steps(job.agents)
        yield job, plug
        assert job.finish() == expected != set()
        assert [file for host in job.agents for file in (folder / f"disks/{host}").iterdir()] == []
        assert not list((folder / "checkpoints").glob("*"))
        assert "from the start" not in job.log.partition("step 4 on")[2]


def test_a_job_loses_a_rank_and_then_a_host_and_ends_with_an_undisturbed_jobs_hash(tmp_path):
    with running(tmp_path, [1, 2], steps=30, environment={}) as (job, _):
        os.kill(job.trap(1, "update")(), signal.SIGKILL)
        job.wait_for(r"recovered at step \d+ on 3 ranks, from a snapshot. Lost no host and [0-4] steps?\. The restart")
        job.wait_for_steps([0, 1])
        job.kill(1, loses_disk=True)
        job.wait_for(r"recovered at step \d+ on 1 rank, from a snapshot. Lost 1 host \(host1\) and [0-4] step")
    assert "connectFullMesh" not in job.log and "torchrun will hang if one joins" in job.log


@pytest.mark.slow
def test_the_same_command_goes_on_after_the_host_of_the_rendezvous_is_lost(tmp_path):
    with running(tmp_path, [2, 1], steps=30) as (job, _):
        job.kill(0, loses_disk=True)
        assert job.agents[1].wait(120) != 0
        job.start(0), job.start(1)
        job.wait_for(r"recovered at step [1-9]\d* on 3 ranks, from a snapshot")


def strike(job, plug, chance, phase):
    host, point = chance.choice([1, 2]), chance.choice(POINTS[phase])
    victim, kind = chance.choice(
        [("rank", "kill"), ("rank", "stop"), ("host", "kill"), ("host", "stop"), ("host", "cut")]
    )
    print(f"{kind} a {victim} of host {host} in a {phase}, at {point}", flush=True)
    if phase == "recovery":
        os.kill(job.trap(chance.randrange(3), "update")(), signal.SIGKILL)
    process, number = job.trap(host, point)(), signal.SIGKILL if kind == "kill" else signal.SIGSTOP
    if victim == "rank":
        os.kill(process, number)
        job.wait_for("recovered at step")
    else:
        plug(host, False) if kind == "cut" else job.signal(host, number)
        job.wait_for_steps({0, 1, 2} - {host})
        job.kill(host, loses_disk=chance.random() < 0.5)
        plug(host, True)
        job.start(host)
    job.wait_for_steps(range(3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_job_survives_ten_seeded_faults(seed, request, tmp_path):
    if seed and not request.config.getoption("soak"):
        pytest.skip("the other jobs are for --soak")
    chance = random.Random(seed)
    with running(tmp_path, [chance.choice([1, 2]) for _ in range(3)], steps=400) as (job, plug):
        for _ in range(10):
            strike(job, plug, chance, chance.choice(list(POINTS)))
