"""Exceptions, signals and other threads leave an engine that goes on giving the right gradients."""

import contextlib
import ctypes
import gc
import itertools
import os
import resource
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, gradients_of, rank, run_backwards, weights_of, whole_copies, wrap
from cluster import TRANSPORTS
from models import Perceptron, feature_batches, square_loss

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
BF16 = torch.bfloat16
M_MMAP_THRESHOLD = -3


def assert_trains(model, dtype=None):
    model.zero_grad()
    batches = [batch.to(dtype) for batch in feature_batches(2)]
    expected = reference.gradients(Perceptron(), square_loss, batches, dtype=dtype)
    assert_same_bits(run_backwards(model, square_loss, batches), expected)


def in_backward_of(layer, action):
    """Once."""

    def hook(module, inputs, output):
        handle.remove()
        output.register_hook(lambda _: action() and None)

    handle = layer.register_forward_hook(hook)


def retry_on_one_rank():
    def fail():
        raise torch.OutOfMemoryError("planned")

    model, batch = wrap(Perceptron(), "replicate", None), feature_batches(2)[rank()]
    if rank() == 1:
        in_backward_of(model.blocks[0][0], fail)
        with pytest.raises(torch.OutOfMemoryError):
            square_loss(model, batch).backward()
        model.zero_grad()
    try:
        square_loss(model, batch).backward()
    except RuntimeError as error:
        assert_trains(model)
        return str(error)
    assert_same_bits(gradients_of(model), reference.gradients(Perceptron(), square_loss, feature_batches(2)))
    return "right"


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("shrink, outcome", [("1", "right"), ("100000", "failed on some ranks only")])
def test_a_retry_never_joins_a_backward_that_has_exchanged_something(cluster, transport, shrink, outcome):
    assert all(
        outcome in result for result in cluster.run(retry_on_one_rank, 2, transport, {"ISOSHARD_SHRINK": shrink})
    )


def interrupt_at_every_line(strategy):
    """Of isoshard's own Python, which the engine also calls back into."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(package):
            return None
        if event in ("line", "return") and next(lines) == point:
            raise KeyboardInterrupt
        return trace

    package, batch = os.path.dirname(isoshard.__file__), feature_batches(1)[0]
    warm = wrap(Perceptron(layers=2), strategy)
    expected = reference.gradients(Perceptron(layers=2), square_loss, [batch.bfloat16()], dtype=BF16)
    for is_first_step, stride in ((True, 7), (False, 1)):
        for point in itertools.count(0, stride):
            model, lines = wrap(Perceptron(layers=2), strategy) if is_first_step else warm, itertools.count()
            sys.settrace(trace)
            try:
                square_loss(model, batch).backward()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            model.zero_grad()
            if next(lines) <= point:
                break
            assert_same_bits(whole_copies(model.state_dict()), weights_of(Perceptron(layers=2)))
            assert_same_bits(run_backwards(model, square_loss, [batch]), expected)
        assert point > 200


@every_strategy
@pytest.mark.sampled(3)
@pytest.mark.slow
def test_ctrl_c_at_any_line_leaves_a_model_that_trains(cluster, strategy):
    cluster.run(interrupt_at_every_line, 0, strategy=strategy)


@contextlib.contextmanager
def room_for(mebibytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as figures:
        used = int(figures.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def take_what_malloc_has_reserved():
    """Other threads' arenas count as used, and malloc falls back on them. How much they have differs between ranks."""
    blocks = []
    with room_for(3):
        for _ in range(64):
            with contextlib.suppress(RuntimeError):
                blocks.append(torch.empty(8 << 20, dtype=torch.uint8))
    return blocks


def run_out_of_memory(strategy):
    """At ever later allocations, the engine's among them. Returns how often."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)  # Or what is freed would leave room, in some ranks.
    torch.backends.mkldnn.enabled = False  # Only some CPUs use it, and its errors do not name the cause.
    model = wrap(nn.Linear(3000, 3000, bias=False), strategy)
    run_backwards(model, square_loss, [torch.ones(1, 3000)] * 2)
    expected = gradients_of(model)
    model.zero_grad()
    reserved = take_what_malloc_has_reserved()
    for failures in itertools.count():
        try:
            with room_for(3 + 6 * failures):
                square_loss(model, torch.ones(1, 3000)).backward()
            break
        except RuntimeError as error:
            assert "alloc" in str(error), error
            model.zero_grad()
    reserved.clear()
    model.zero_grad()
    assert_same_bits(run_backwards(model, square_loss, [torch.ones(1, 3000)] * 2), expected)
    return failures


@pytest.mark.parametrize("count, transport", [(1, "auto"), (2, "shm"), (2, "c10d")])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_ranks_that_all_run_out_of_memory_go_on(cluster, count, transport, strategy):
    cluster.stop()
    failures = cluster.run(run_out_of_memory, count, transport, strategy=strategy)
    cluster.stop()
    assert min(failures) > 3, failures


def on_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


@pytest.mark.devices("cpu")
@pytest.mark.ranks(1, 2)
@every_strategy
@pytest.mark.parametrize("evaluated", ["another model", "the same model"])
@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.sampled(3)
def test_an_evaluation_on_another_thread_disturbs_nothing(strategy, evaluated, during):
    @torch.no_grad()
    def evaluate():
        outputs.append(other(batch))

    def meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            on_another_thread(evaluate)

    model, outputs, batch = wrap(Perceptron(), strategy), [], feature_batches(1)[0].bfloat16()
    other = model if evaluated == "the same model" else wrap(Perceptron(), strategy)
    for _ in range(3):
        if during == "backward":
            in_backward_of(model.blocks[1][0], meanwhile)
        elif not outputs:
            model.blocks[1][0].register_forward_hook(meanwhile)
        assert_trains(model, BF16)
    assert outputs and all(torch.equal(output, Perceptron().bfloat16()(batch)) for output in outputs)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(1, 2)
def test_backwards_on_two_threads_are_right_on_one_rank_and_refused_on_more():
    def meanwhile():
        if alone:
            on_another_thread(lambda: assert_trains(other))
        else:
            with pytest.raises(RuntimeError, match="two threads are running backwards"):
                on_another_thread(lambda: assert_trains(other))

    model, other = (wrap(Perceptron(), "replicate", None) for _ in range(2))
    alone = torch.distributed.get_world_size() == 1
    in_backward_of(model.blocks[1][0], meanwhile)
    assert_trains(model)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["c10d"])
def test_no_transfer_holds_a_python_object():
    """Gloo's thread would need the GIL to let go of it, which aborts an interpreter that is ending."""

    def look(*_):
        gc.collect()
        seen.append(watched() is None)

    def leave(*_):
        hooks.pop().__exit__()

    def pack(tensor):
        return tensor

    model, seen, batch = wrap(Perceptron(), dtype=None), [], feature_batches(1)[0]
    with torch.no_grad():
        model(batch)
        hooks, watched = [torch.autograd.graph.saved_tensors_hooks(pack, pack)], weakref.ref(pack)
        hooks[0].__enter__()
        del pack
        # The blocks' gathers began under the hooks, and have not been waited for.
        model.register_forward_pre_hook(leave)
        model.register_forward_pre_hook(look)
        model(batch)
    assert seen == [True]


SCRIPT = """
import sys, threading, torch, isoshard
torch.distributed.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
model = torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(3)))
for module in [*model, model]:
    isoshard.fully_shard(module)
model(torch.ones(500)).sum().backward()
model.forward = model[0]
model(torch.ones(500))  # It drops the gathers that it began for the other two.
torch.distributed.destroy_process_group()
assert threading.active_count() == 1
"""


def test_a_process_exits_cleanly_just_after_dropping_a_transfer(tmp_path):
    environment = os.environ | {"ISOSHARD_TRANSPORT": "c10d", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SCRIPT, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, place], env=environment) for place in "01"]
    assert [process.wait(120) for process in ranks] == [0, 0]
