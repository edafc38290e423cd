"""`@pytest.mark.ranks(2, 3)` runs a test's body on that many real ranks, once on each transport."""

import functools
import inspect
import math
import os
import random
import zlib
from collections import defaultdict

import pytest

import simulator
from cluster import TRANSPORTS, Cluster
from places import SUPPORT

_started = []

# For the scripts that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))

# Inductor would start a pool of workers, and try out each instruction set in a new interpreter, on every rank.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda", simulator.DEVICE], help="what ranks compute on")
    parser.addoption("--backend", help="gloo makes ranks share one GPU")
    parser.addoption("--rank-seconds", type=float, default=300, help="after which a test's ranks count as hanging")
    parser.addoption("--exhaustive", action="store_true", help="run every case, on both transports, and the slow tests")
    parser.addoption("--soak", action="store_true", help="run the fault, endurance and sequence tests at full length")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts, transports): run the test on that many rank processes")
    config.addinivalue_line("markers", "devices(*names): the devices that the test is for, the usual one first")
    config.addinivalue_line("markers", "reproducible: run on ranks that are kept for that mode, which has no off")
    config.addinivalue_line("markers", "slow: run it only under --exhaustive or --soak")
    config.addinivalue_line("markers", "sampled(one_in): without those, run that share of its cases, always the same")


@functools.cache
def _cluster_on(device, backend, timeout, _is_for_reproducible_mode):
    _started.append(Cluster(device, backend, timeout))
    return _started[-1]


def _device_for(node):
    """`None` if the test is not for this run's device."""
    wanted = node.config.getoption("device")
    if marker := node.get_closest_marker("devices"):
        usual = marker.args[0] if wanted == "cpu" and marker.args[0] != "cuda" else None
        return wanted if wanted in marker.args else usual
    return wanted if wanted == "cpu" or node.get_closest_marker("ranks") else None


def _cluster_for(node):
    is_kept = node.get_closest_marker("reproducible") is not None
    return _cluster_on(_device_for(node), *map(node.config.getoption, ("backend", "rank_seconds")), is_kept)


def pytest_unconfigure():
    for cluster in _started:
        cluster.stop()


@pytest.fixture(scope="module")
def cluster(request):
    return _cluster_for(request.node)


def _repeats(items):
    """Half of each matrix of tests, as on a chessboard. Every value of every argument is still run."""
    by_function = defaultdict(list)
    for item in items:
        if item.get_closest_marker("ranks"):
            by_function[item.function].append(item)
    for cases in by_function.values():
        settings = [dict(case.callspec.params) for case in cases]
        for setting in settings:
            setting["count"], setting["transport"] = setting.pop("world")
        values = {name: list(dict.fromkeys(repr(setting[name]) for setting in settings)) for name in settings[0]}
        # Arguments that vary together count as one.
        axes = {tuple(values[name].index(repr(setting[name])) for setting in settings) for name in values}
        sizes = [max(axis) + 1 for axis in axes if any(axis)]
        if len(values["transport"]) == 2 and len(sizes) > 1 and math.prod(sizes) == len(cases):
            yield from (case for case, *places in zip(cases, *axes, strict=True) if sum(places) % 2)


def _unsampled(items):
    by_function = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            yield item
        elif item.get_closest_marker("sampled"):
            by_function[item.function].append(item)
    for function, cases in by_function.items():
        (one_in,) = cases[0].get_closest_marker("sampled").args
        yield from random.Random(function.__name__).sample(cases, len(cases) - math.ceil(len(cases) / one_in))


@pytest.fixture
def is_thorough(request):
    return _is_thorough(request.config)


def _is_thorough(config):
    return config.getoption("exhaustive") or config.getoption("soak")


def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if _device_for(item) is None}
    left_out |= set() if config.getoption("exhaustive") else set(_repeats(items))
    left_out |= set() if _is_thorough(config) else set(_unsampled([item for item in items if item not in left_out]))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        is_on_cpu = _device_for(metafunc.definition) == "cpu"
        transports = marker.kwargs.get("transports", TRANSPORTS) if is_on_cpu else ["c10d"]
        worlds = [(count, name) for count in marker.args for name in (transports if count > 1 else ["auto"])]
        metafunc.fixturenames.append("world")
        metafunc.parametrize("world", worlds, ids=[f"{count}-{name}" for count, name in worlds])


def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    # Poisoning adds a barrier, which could hide that one is missing. So a third of the tests go without.
    environment = {"ISOSHARD_POISON": "1" if zlib.crc32(pyfuncitem.name.encode()) % 3 else "0"}
    # Tensors then go through the process group, as a GPU's do, and not over the engine's own sockets.
    environment |= {"GLOO_DEVICE_TRANSPORT": "TCP"} if zlib.crc32(pyfuncitem.name.encode()) % 4 == 0 else {}
    _cluster_for(pyfuncitem).run(pyfuncitem.obj, *pyfuncitem.callspec.params["world"], environment, **arguments)
    return True
