"""Peak memory of the whole host for two ranks, as proportional set size, so that a shared page counts once.

    OMP_NUM_THREADS=1 python benchmarks/memory.py

Each measurement has processes of its own. It also times wrapping and steps, to show how all three grow with a model.
"""

import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from dataclasses import asdict, dataclass
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist

import contenders
from workloads import WORKLOADS, Workload, time_in_turns

RANKS = 2


@dataclass(frozen=True)
class Measurement:
    """MiB are counted from the idle ranks', which is torch itself."""

    idle_mib: float
    peak_mib: float
    early_mib: float  # After a tenth of the steps.
    late_mib: float
    wrap_ms: float
    step_ms: float


def host_mib(processes: list[int]) -> float:
    texts = (Path(f"/proc/{process}/smaps_rollup").read_text() for process in processes)
    return sum(int(size) for text in texts for size in re.findall(r"^Pss: +(\d+)", text, re.MULTILINE)) / 1024


def _rank(
    rank: int, store: str, name: str, workload: Workload, dtype: torch.dtype, steps: int, news: SimpleQueue
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    # What a contender imports on first use, and the code that it runs, are no part of a model's memory.
    contenders.make(name, Workload(width=8, layers=1, tokens=4, vocabulary=8), dtype).step()
    processes = [0] * RANKS
    dist.all_gather_object(processes, os.getpid())
    idle = host_mib(processes)
    dist.barrier()
    start = time.perf_counter()
    contender = contenders.make(name, workload, dtype)
    wrap_ms = 1e3 * (time.perf_counter() - start)
    step_ms = statistics.median(time_in_turns({name: contender.step}, max(3, steps // 10))[name])
    early = host_mib(processes)
    if rank == 0:
        news.put("watch")
    for _ in range(steps):
        contender.step()
    if rank == 0:
        news.put((idle, early - idle, host_mib(processes) - idle, wrap_ms, step_ms))
    dist.barrier()
    time.sleep(0.3)  # The watcher may be reading.


def measure(name: str, workload: Workload, dtype: torch.dtype, steps: int = 4) -> Measurement:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["contenders"])
    news = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        options = (f"{folder}/store", name, workload, dtype, steps, news)
        ranks = [context.Process(target=_rank, args=(rank, *options)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        peak = 0.0
        for watches in (False, True):
            while news.empty():
                if not all(process.is_alive() for process in ranks):
                    raise RuntimeError(f"a rank of {name} ended early")
                peak = max(peak, host_mib([process.pid or 0 for process in ranks])) if watches else 0
                time.sleep(0.002 if steps < 100 else 0.2)
            last = news.get()
        for process in ranks:
            process.join()
    idle, *rest = last
    return Measurement(idle, peak - idle, *rest)


def main() -> None:
    def show(kind: str, label: str, name: str, result: Measurement) -> None:
        print(json.dumps({"kind": kind, "workload": label, "contender": name, **asdict(result)}), flush=True)

    for dtype in (torch.float32, torch.bfloat16):
        for name in (contenders.OURS, contenders.OURS_GLOO, contenders.FSDP2, contenders.FSDP2_KEPT, contenders.DDP):
            show("peak", f"large layers, {str(dtype)[6:]}", name, measure(name, WORKLOADS["large layers"], dtype, 3))
    small = Workload(width=128, layers=4, tokens=16, vocabulary=64)
    show("long", "500 steps", contenders.OURS, measure(contenders.OURS, small, torch.float32, steps=500))
    sizes = {"base": (160, 4), "ten times the layers": (160, 40), "ten times the parameters": (508, 4)}
    for label, (width, layers) in sizes.items():
        workload = Workload(width, layers, tokens=16, vocabulary=64)
        show("growth", label, contenders.OURS, measure(contenders.OURS, workload, torch.float32))


if __name__ == "__main__":
    main()
