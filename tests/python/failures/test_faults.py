"""A rank that dies, stalls, raises or exits makes the others raise. The cluster fails any test that hangs."""

import itertools
import os
import random
import resource
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import faults
import isoshard
from checks import assert_meets_contract, rank, run_backwards, wrap
from cluster import TRANSPORTS
from models import LanguageModel

EVERY_KIND = list(itertools.product(faults.KINDS, faults.PHASES, TRANSPORTS))
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")


def pytest_generate_tests(metafunc):
    if "fault" in metafunc.fixturenames:
        seeds = range(200 if metafunc.config.getoption("soak") else len(EVERY_KIND))
        chosen = [faults.Fault.draw(*EVERY_KIND[seed % len(EVERY_KIND)], random.Random(seed)) for seed in seeds]
        metafunc.parametrize("fault", chosen, ids=str)


@pytest.mark.sampled(3)
def test_a_fault_is_reported_and_loses_nothing(cluster, fault, tmp_path):
    reports, struck_at = faults.run_into(cluster, fault, tmp_path)
    for report in reports:
        assert faults.blames(report.error, fault), report.error
        assert report.later_error is None or "lost touch earlier" in report.later_error
    waited = max(report.time for report in reports) - struck_at
    assert waited < (reports[0].timeout if fault.kind == "stop" else 0) + 5
    assert fault.kind != "stop" or waited > reports[0].timeout / 2
    if fault.ranks == 2 or fault.transport == "shm" or fault.kind == "stop":
        assert any(faults.names_the_victim(report.error, fault) for report in reports), reports

    saved = max(report.saved for report in reports)
    for first_step in cluster.run(faults.recover, fault.ranks_after, fault.transport, folder=tmp_path):
        assert first_step in (saved, saved + 1)
    assert not list(Path("/dev/shm").glob("*isoshard*"))


def error_of_training(model):
    try:
        run_backwards(model)
    except RuntimeError as error:
        return str(error)
    return "no error"


def die_and_leave_a_child():
    model = wrap(LanguageModel())
    run_backwards(model)
    dist.barrier()
    if rank() == 1:
        if os.fork() == 0:
            time.sleep(15)  # Longer than the timeout.
            os._exit(0)
        model.blocks[1].up.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    return error_of_training(model)


def test_a_forked_child_does_not_hide_a_death(cluster):
    survivor, _ = cluster.run(die_and_leave_a_child, 2, "shm", {"ISOSHARD_TIMEOUT": "10"}, may_die=True)
    cluster.stop()
    assert "the forward of unit 'LanguageModel': rank 1 has exited" in survivor


def lose_the_last_rank():
    model = wrap(LanguageModel())
    run_backwards(model)
    if rank() == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1 + rank())
    return error_of_training(model)


def test_the_first_rank_to_notice_a_death_over_gloo_names_it(cluster):
    first, *_ = cluster.run(lose_the_last_rank, 4, "c10d", may_die=True)
    assert "gathering unit 'LanguageModel' for a forward: rank 3 did not answer" in first


def wait_until_interrupted():
    model = wrap(LanguageModel())
    run_backwards(model)
    if rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            run_backwards(model)
        dist.destroy_process_group()
    return isoshard.stats(model).transport


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ctrl_c_ends_a_wait(cluster, transport):
    assert cluster.run(wait_until_interrupted, 2, transport, timeout=60) == [transport] * 2


SCRIPT = """
import os, signal, sys, time, torch, isoshard
rank = int(sys.argv[2])
torch.distributed.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
model = isoshard.fully_shard(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
print("waiting", flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
time.sleep(600) if rank else model(torch.ones(2))
"""


def test_a_process_that_is_interrupted_in_a_collective_exits(tmp_path):
    """Gloo's destructor would wait for that collective."""
    environment = os.environ | {"ISOSHARD_TRANSPORT": "c10d", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SCRIPT, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, place], env=environment, stdout=subprocess.PIPE) for place in "01"]
    try:
        assert ranks[0].stdout.readline()
        time.sleep(0.5)
        ranks[0].send_signal(signal.SIGINT)
        assert ranks[0].wait(60) == -signal.SIGINT and ranks[1].poll() is None
    finally:
        for process in ranks:
            process.kill()
            process.communicate()


@needs_root
@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_another_user_cannot_open_the_shared_memory():
    wrap(LanguageModel())
    (segment,) = faults.open_segments()
    assert stat.S_IMODE(segment.stat().st_mode) == 0o600
    assert subprocess.run(["head", "-c1", segment], capture_output=True).returncode == 0
    assert b"denied" in subprocess.run(["head", "-c1", segment], capture_output=True, user=NOBODY).stderr


@needs_root
@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["auto"])
def test_a_rank_of_another_user_is_not_given_the_shared_memory():
    os.seteuid(NOBODY if rank() == 1 else 0)
    try:
        model = isoshard.fully_shard(torch.nn.Linear(2, 2))
    finally:
        os.seteuid(0)
    assert isoshard.stats(model).transport == "c10d"


def train_without_address_space():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if rank() == 1:
        with open("/proc/self/statm") as figures:
            used = int(figures.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, limits[1]))
    try:
        return isoshard.stats(assert_meets_contract(LanguageModel(), "full", dtype=torch.float32)).transport
    except RuntimeError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_all_ranks_fall_back_when_one_cannot_map_shared_memory(cluster):
    cluster.stop()  # Earlier tests' mappings would make room when they go.
    assert cluster.run(train_without_address_space, 3, "auto") == ["c10d"] * 3
    assert all("rank 1 could not map shared memory" in e for e in cluster.run(train_without_address_space, 3, "shm"))
