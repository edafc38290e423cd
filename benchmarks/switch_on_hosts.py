"""A script for Trainer that accumulates four times, on two hosts with a slow link: stock, and under the switch.

    OMP_NUM_THREADS=1 python benchmarks/switch_on_hosts.py

The switch has no off, so each contender is a job of its own. Memory is a host's peak proportional set size above idle,
and is sampled after the steps that are timed.
"""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    logging,
)

import isoshard
import slow_link
from memory import host_mib
from workloads import summary

ACCUMULATION, WARM_UP, TIMED, WATCHED = 4, 2, 4, 2
# Ranks tell their host what to do with the memory that it sees: 1 to take it for idle, and 2 to look for a peak.
phase = multiprocessing.Value("i", 0)
results: "multiprocessing.SimpleQueue[tuple[list[float], float]]" = multiprocessing.SimpleQueue()


def train(width: int, is_sharded: bool, steps: int, callbacks: list[Any]) -> int:
    """Returns the number of parameter elements."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=width, n_layer=3, n_head=4))
    rows = [
        {"input_ids": row, "labels": row}
        for row in torch.randint(32, (steps * ACCUMULATION * dist.get_world_size(), 8))
    ]
    options: dict[str, Any] = {"fsdp": True, "fsdp_config": {"version": 2}} if is_sharded else {}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ACCUMULATION, "max_steps": steps}
    options |= {"use_cpu": True, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    accelerate.state.AcceleratorState._reset_state(True)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, TrainingArguments(folder, **options), train_dataset=rows, callbacks=callbacks)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    assert all(isinstance(parameter, DTensor) == is_sharded for parameter in model.parameters()), (
        "FSDP2 is not as asked"
    )
    return sum(parameter.numel() for parameter in model.parameters())


def run_rank(is_switched: bool, is_sharded: bool) -> None:
    times, sent, starts = [], [], [0.0]

    class Measuring(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            dist.barrier()
            times.append(1e3 * (time.perf_counter() - starts[-1]))
            sent.append(slow_link.bytes_sent())
            phase.value = 2 if WARM_UP + TIMED <= state.global_step < state.max_steps else 0
            starts.append(time.perf_counter())

    if is_switched:
        isoshard.reproducible()
    else:
        from unchanged.common import allow_fsdp_on_cpu  # type: ignore[import-not-found]

        allow_fsdp_on_cpu() if is_sharded else None
    # What a contender imports on first use, and the code that it runs, are no part of a model's memory.
    train(8, is_sharded, 2, [])
    dist.barrier()
    phase.value = 1
    time.sleep(0.5)
    phase.value = 0
    dist.barrier()
    elements = train(256, is_sharded, WARM_UP + TIMED + WATCHED, [Measuring()])
    if dist.get_rank() == 0:
        results.put((times[WARM_UP : WARM_UP + TIMED], (sent[-1] - sent[-2]) / elements))


def measure(host: slow_link.Host, is_switched: bool, is_sharded: bool) -> tuple[list[float], float, float]:
    seen: dict[int, list[float]] = {1: [], 2: []}

    def watch(processes: list[int]) -> None:
        with contextlib.suppress(OSError):  # A rank has ended.
            if now := phase.value:
                seen[now].append(host_mib(processes))

    host.run(run_rank, is_switched, is_sharded, watch=watch)
    return *(results.get() if host.number == 0 else ([], 0.0)), max(seen[2]) - seen[1][0]


def main() -> None:
    logging.set_verbosity_error()
    host = slow_link.enter_host(slow_link.parser(__doc__, ranks_per_host=4).parse_args())
    rows = [["Set up for", "Bytes an element", "Stock's", "Step, ms", "Stock's", "Ratio", "MiB", "Stock's", "Ratio"]]
    for is_sharded in (False, True):
        (times, sent, peak), (stock_times, stock_sent, stock_peak) = (
            measure(host, on, is_sharded) for on in (True, False)
        )
        if host.number == 0:
            ratio = statistics.median(times) / statistics.median(stock_times)
            rows.append(["FSDP2" if is_sharded else "DDP", f"{sent:.1f}", f"{stock_sent:.1f}"])
            rows[-1] += [summary(times), summary(stock_times), f"{ratio:.2f}"]
            rows[-1] += [f"{peak:.0f}", f"{stock_peak:.0f}", f"{peak / stock_peak:.2f}"]
    for row in rows if host.number == 0 else ():
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main()
