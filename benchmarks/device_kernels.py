"""Each of isoshard's kernels on a GPU: whether it gives the CPU kernel's bits, and its speed beside a device copy.

python benchmarks/device_kernels.py

Bytes read and bytes written both count. It exits 1 if the kernels are not in use, or give other bits. Speed is
only reported: a kernel that does much arithmetic on each byte cannot keep up with a copy.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch

import devices
from isoshard import _C

ROUNDS, RUNS_IN_A_ROUND = 5, 4
ODD_SIZES = (1031, 1_000_003)


def bytes_a_second(run: Callable[[], object], count: int) -> float:
    """Several runs are queued together, so that the time to launch one hides behind the one before."""
    seconds = []
    for _ in range(1 + ROUNDS):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(RUNS_IN_A_ROUND):
            run()
        torch.accelerator.synchronize()
        seconds.append((time.perf_counter() - start) / RUNS_IN_A_ROUND)
    return count / statistics.median(seconds[1:])


def gives_the_cpus_bits(device: torch.device, place: int, elements: int) -> bool:
    results = [_C.kernel_trials(each, elements)[place].run() for each in (device, torch.device("cpu"))]
    return all(torch.equal(*(t.cpu().flatten().view(torch.uint8) for t in pair)) for pair in zip(*results, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", devices.SIMULATED], default="cuda")
    parser.add_argument("--elements", type=int, default=1 << 28, help="in each timed tensor: far more than the cache")
    arguments = parser.parse_args()
    devices.take(arguments.device)
    device = torch.get_default_device()
    faults = [f"The kernels are not in use: {reason}."] if (reason := _C.why_no_kernels(device)) else []
    source, destination = torch.rand(arguments.elements), torch.empty(arguments.elements)
    copy = bytes_a_second(lambda: destination.copy_(source), 2 * source.nbytes)
    print(f"A device copy moves {copy / 1e9:.1f} GB a second.\n")
    print("| Kernel | The CPU's bits | Over a copy's bytes a second | ATen's operators, the same |\n|---|---|---|---|")
    for place, trial in enumerate(_C.kernel_trials(device, arguments.elements)):
        is_same = all(gives_the_cpus_bits(device, place, size) for size in ODD_SIZES if size <= arguments.elements)
        ours = bytes_a_second(trial.run, trial.bytes) / copy
        os.environ["ISOSHARD_KERNELS"] = "aten"
        smaller = _C.kernel_trials(device, arguments.elements // 8)[place]
        atens = bytes_a_second(smaller.run, smaller.bytes) / copy
        del os.environ["ISOSHARD_KERNELS"]
        print(f"| {trial.name} | {'yes' if is_same else 'NO'} | {ours:.2f} | {atens:.2f} |", flush=True)
        if not is_same:
            faults.append(f"'{trial.name}' does not give the CPU's bits.")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
