"""Two hosts of two ranks each, under torchrun. This file is also the script that the ranks run."""

import contextlib
import itertools
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import isoshard
import reference
from checks import assert_same_bits, rank, run_backwards
from hosts import ADDRESSES, LINK, two_hosts
from models import LanguageModel, next_token_loss, token_batches


def test_two_hosts_give_the_bits_of_one_process_and_report_a_cut_link():
    with two_hosts() as hosts:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        torchrun += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        # The launchers need the link too, so only what the ranks say counts.
        agents = [
            subprocess.Popen([*host, *torchrun, f"--node-rank={index}", __file__], stdout=subprocess.PIPE, text=True)
            for index, host in enumerate(hosts)
        ]
        try:
            said = [(line for line in agent.stdout if line.endswith("passed\n")) for agent in agents]
            # After a failure on the first host, the other might never end.
            lines = list(itertools.takewhile(bool, (next(host, "") for host in said for _ in range(2))))
        finally:
            for agent in agents:
                agent.terminate()  # It passes that on to its ranks, and then waits in vain for the other host.
            for agent in agents:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    agent.wait(2)
                agent.kill()
                agent.wait()
    assert sorted(lines) == [f"rank {index} passed\n" for index in range(4)]


def main():
    dist.init_process_group("gloo")
    policy = isoshard.MixedPrecisionPolicy(torch.bfloat16)
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches(), dtype=torch.bfloat16)
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("host", "rank"))
    for mesh in (None, square):
        model = isoshard.auto_shard(LanguageModel(), mesh=mesh, mp_policy=policy)
        isoshard.set_gradient_reduce_sum(model)
        assert_same_bits(run_backwards(model), expected)
        assert isoshard.stats(model).transport == "c10d"
    # All four have one host name. Only neighbours can share memory.
    assert isoshard.stats(isoshard.auto_shard(LanguageModel(), mesh=square["rank"])).transport == "shm"

    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("ISOSHARD_TIMEOUT", "5")
        dist.barrier()
        model = isoshard.auto_shard(LanguageModel())
    run_backwards(model)
    dist.barrier()
    if rank() == 0:
        time.sleep(1)  # For the barrier's last messages.
        subprocess.run(["ip", "link", "set", LINK, "down"], check=True)
    with pytest.raises(
        RuntimeError, match="(for a forward|forward of unit '.*'): .*(process group failed|did not answer)"
    ):
        run_backwards(model)
    sys.stdout.write(f"\nrank {rank()} passed\n")  # Gloo may have left a line open.
    sys.stdout.flush()
    os._exit(0)  # An orderly exit would wait on the cut link.


if __name__ == "__main__":
    main()
