"""A job that has finished exits 0, however late gloo's threads are."""

import os
import re
import subprocess
import sys

SCRIPT = """
import atexit, gc, os, sys, time
import torch, torch.distributed as dist

def linger(_):
    # On gloo's thread, after it has reported the result, and in need of the GIL.
    end = time.thread_time() + 0.1
    while time.thread_time() < end:
        pass

def last_collective():
    store.wait(["attached"]) if rank else None
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    if not rank:
        future.add_done_callback(linger)
        store.set("attached", "")
    future.wait()

atexit.register(lambda: ending == "in a handler" and last_collective())  # It runs after isoshard's own.
import isoshard

isoshard._wrap.runtime.exiting._LONGEST_WAIT = float("inf")  # The wait must end because the threads are done.
gc.freeze()
for ending in ("destroyed", "left open", "in a handler"):
    ranks = []
    for rank in range(2):
        if (process := os.fork()) == 0:
            store = dist.FileStore(f"{sys.argv[1]}/{ending}")
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            model = isoshard.fully_shard(torch.nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (2,)))
            model(torch.ones(2)).sum().backward()
            last_collective() if ending != "in a handler" else None
            dist.destroy_process_group() if ending == "destroyed" else None
            sys.exit()
        ranks.append(process)
    print("statuses", *(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) for process in ranks), flush=True)
ending = None
"""


def test_ranks_exit_0_while_a_thread_of_gloos_still_needs_python(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], env=environment, text=True, timeout=200)
    assert re.findall(r"statuses (.*)", output) == ["0 0"] * 3
