"""Milliseconds to save and load a 400 MB checkpoint, beside `torch.distributed.checkpoint` on the same model.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/checkpoints.py [FOLDER]
"""

import itertools
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import isoshard
from workloads import Workload, print_row, summary, time_in_turns

ROUNDS = 9


def main(folder: Path) -> None:
    model, blocks = Workload(width=512, layers=9, tokens=4, vocabulary=5000).build()
    for module in [*blocks, model]:
        isoshard.fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    checkpoints, steps = isoshard.Checkpoints(folder / "series", keep=1), itertools.count()
    # `async_save` uses its group from another thread.
    group: Any = dist.new_group(backend="gloo")
    pending: list[Any] = []

    def stock_state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def stock_load() -> None:
        dcp.load(state := stock_state(), checkpoint_id=folder / "stock")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def stock_load_model() -> None:
        dcp.load(state := {"model": model.state_dict()}, checkpoint_id=folder / "stock")
        model.load_state_dict(state["model"])

    def settle(_: str) -> None:
        checkpoints.wait()
        while pending:
            pending.pop().result()

    pairs: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "Save": (
            lambda: isoshard.save(folder / "ours", model, optimizer),
            lambda: dcp.save(stock_state(), checkpoint_id=folder / "stock"),
        ),
        "Blocked by a background save": (
            lambda: checkpoints.save(next(steps), model, optimizer),
            lambda: pending.append(dcp.async_save(stock_state(), checkpoint_id=folder / "async", process_group=group)),
        ),
        "Load": (lambda: isoshard.load(folder / "ours", model, optimizer), stock_load),
        "Load the model alone": (lambda: isoshard.load(folder / "ours", model), stock_load_model),
    }
    print_row("", "isoshard", "Stock", "Ratio")
    for name, (ours, stock) in pairs.items():
        times = time_in_turns({"isoshard": ours, "stock": stock}, ROUNDS, settle)
        settle(name)
        first, second = map(statistics.median, times.values())
        print_row(name, *map(summary, times.values()), f"{first / second:.2f}")
    print_row("Size", f"{sum(file.stat().st_size for file in (folder / 'ours').iterdir()) / 1e6:.0f} MB")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    shared = [tempfile.mkdtemp(dir=next(iter(sys.argv[1:]), None)) if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(shared)
    main(Path(shared[0]))
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(shared[0])
    dist.destroy_process_group()
