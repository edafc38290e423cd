"""Loads the accelerator of tests/simulator/ into this process, for good, as the device `simulated`."""

import contextlib
import ctypes
import functools
import json
import types
import weakref
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from places import BUILD

DEVICE = "simulated"


@dataclass
class Report:
    races: list[str]
    host_waits: int
    peak_bytes: int
    has_joined: bool  # The current stream comes after all work.
    operators: dict[int, int]  # By stream. The default stream is 0.
    overlapped: dict[int, int]  # How many of the default stream's could run beside each other stream's.


@contextlib.contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _device_module():
    module = types.ModuleType(DEVICE)
    constants = {"is_available": True, "is_initialized": True, "_is_in_bad_fork": False, "device_count": 2}
    constants |= {"manual_seed": None, "manual_seed_all": None}
    constants |= {"get_amp_supported_dtype": [torch.bfloat16, torch.float16], "_lazy_init": None}
    for name, value in constants.items():
        setattr(module, name, lambda *_, value=value: value)
    # Its operators draw from the CPU's generator.
    module.get_rng_state = lambda *_: torch.get_rng_state()
    module.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    module.current_device = torch.accelerator.current_device_index
    module.set_device = lambda _: None  # A mesh would spread the ranks over the devices.
    module.device = lambda _: contextlib.nullcontext()
    module.Stream, module.Event, module.stream = torch.Stream, torch.Event, _on_stream
    module.current_stream, module.synchronize = torch.accelerator.current_stream, torch.accelerator.synchronize
    return module


def _split_a_bound_world():
    """NCCL makes a group from a world that is bound to a device by a split, which waits for every rank."""
    c10d, splits = dist.distributed_c10d, weakref.WeakKeyDictionary()
    make_group = c10d._new_process_group_helper

    def split(*args, **kwargs):
        if dist.is_initialized() and (world := dist.group.WORLD).bound_device_id:
            splits[world] = splits.get(world, 0) + 1
            store, keys = c10d._get_default_store(), [f"split {splits[world]}/{r}" for r in range(world.size())]
            store.set(keys[world.rank()], "")
            try:
                store.wait(keys, timedelta(seconds=20))
            except RuntimeError as error:
                raise RuntimeError("only some ranks split the world, so NCCL would hang") from error
        return make_group(*args, **kwargs)

    c10d._new_process_group_helper = split
    c10d._get_split_source = lambda *_: None  # Gloo itself makes the group afresh.


@functools.cache
def load():
    library = ctypes.CDLL(str(BUILD / "tests/simulator/libisoshard_simulator.so"), ctypes.RTLD_GLOBAL)
    library.simulator_take_report.restype = ctypes.c_char_p
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module())
    _split_a_bound_world()
    return library


def take_report():
    """What happened since the last call."""
    figures, *races = load().simulator_take_report().decode().splitlines()
    host_waits, peak_bytes, has_joined, operators, overlapped = json.loads(figures)
    return Report(races, host_waits, peak_bytes, bool(has_joined), dict(operators), dict(overlapped))
