"""A rank that dies or stalls makes the others raise. The cluster fails any test that hangs."""

import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist

import isoshard
from checks import assert_meets_contract, rank, run_backwards, wrap
from cluster import TRANSPORTS, Died
from models import LanguageModel


def error_of_training(model):
    try:
        run_backwards(model)
    except RuntimeError as error:
        return str(error)
    return "no error"


def lose_a_rank(phase, strategy, leaves_a_child=False):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_later(module, inputs, output):
        output.register_hook(die)

    model = wrap(LanguageModel(), strategy)
    run_backwards(model)
    dist.barrier()
    if rank() == 1:
        if leaves_a_child and os.fork() == 0:
            time.sleep(15)  # Longer than the timeout.
            os._exit(0)
        model.blocks[1].up.register_forward_hook(die if phase == "forward" else die_later)
    return error_of_training(model)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("strategy", ["full", "replicate"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_killed_rank_makes_its_peers_raise(cluster, transport, strategy, phase):
    first, killed, last = cluster.run(
        lose_a_rank, 3, transport, may_die=True, timeout=60, phase=phase, strategy=strategy
    )
    assert killed is Died
    cause = "rank 1 has exited or was killed" if transport == "shm" else "the process group failed"
    assert cause in first and cause in last


def test_a_forked_child_does_not_hide_a_death(cluster):
    options = {"phase": "forward", "strategy": "full", "leaves_a_child": True}
    survivor, _ = cluster.run(lose_a_rank, 2, "shm", {"ISOSHARD_TIMEOUT": "10"}, may_die=True, **options)
    assert "gathering unit 'blocks.2' for a forward: rank 1 has exited" in survivor


def stall_a_rank():
    model = wrap(LanguageModel())
    run_backwards(model)
    if rank() == 1:
        return None
    return error_of_training(model), error_of_training(model)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_stalled_rank_is_reported_at_the_timeout(cluster, transport):
    (first, second), _ = cluster.run(stall_a_rank, 2, transport, {"ISOSHARD_TIMEOUT": "4"}, timeout=60)
    assert "gathering unit 'LanguageModel'" in first
    assert ("rank 1 did not answer" if transport == "shm" else "Timed out") in first
    assert "lost touch earlier" in second


def wait_until_interrupted():
    model = wrap(LanguageModel())
    run_backwards(model)
    if rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            run_backwards(model)


def test_an_interrupt_ends_a_wait_on_shared_memory(cluster):
    cluster.run(wait_until_interrupted, 2, "shm", timeout=60)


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
