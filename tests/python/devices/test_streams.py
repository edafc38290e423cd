"""The accelerator path. On the simulator, the cluster fails any test in which two streams race."""

import os
import threading

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
import simulator
from checks import assert_same_bits, device, rank, ranks, run_backwards, weights_of, wrap
from models import LanguageModel, next_token_loss, token_batches

pytestmark = pytest.mark.devices(simulator.DEVICE, "cuda")
on_the_simulator = pytest.mark.devices(simulator.DEVICE)

OFFLOAD = {"offload_policy": isoshard.CPUOffloadPolicy()}
SET_UPS = {
    "full": {},
    "zero2": {"reshard_after_forward": False},
    "replicate": None,
    "hsdp": {"mesh": (2, 2)},
    "teams": {"reshard_after_forward": 2},
    "offload": OFFLOAD,
    "offload, not pinned": {"offload_policy": isoshard.CPUOffloadPolicy(pin_memory=False)},
    "offload, by columns": OFFLOAD | {"shard_placement_fn": lambda parameter: Shard(parameter.ndim - 1)},
    "offload, hsdp": OFFLOAD | {"mesh": (2, 2)},
}


def deep_model():
    """More units than one round takes, so that stages of different units overlap."""
    return LanguageModel(layers=11, width=8)


def large_model(layers=4):
    """Each unit has rounds of its own."""
    return LanguageModel(layers=layers, width=600)


def shard(model, options, library=isoshard, dtype=torch.bfloat16):
    if options is None:
        return wrap(model, "replicate", dtype)
    if "mesh" in options:
        options = options | {"mesh": init_device_mesh(device(), options["mesh"])}
    for module in [*model.blocks, model]:
        library.fully_shard(module, mp_policy=library.MixedPrecisionPolicy(dtype), **options)
    isoshard.set_gradient_reduce_sum(model)
    return model


def assert_trains_as_plain(build, options, dtype=torch.bfloat16, prepare=lambda _: None):
    plain, model, batches = build(), shard(build(), options, dtype=dtype), token_batches(2 * ranks())
    prepare(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=2**-10, foreach=False) for each in (plain, model)]
    for _ in range(2):
        expected = reference.gradients(plain, next_token_loss, batches, dtype=dtype)
        for name, parameter in plain.named_parameters():
            parameter.grad = expected[name]
        for batch in batches[rank() :: ranks()]:
            next_token_loss(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_bits(weights_of(model), weights_of(plain))
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", SET_UPS)
def test_every_set_up_trains_as_plain_pytorch(name):
    assert_trains_as_plain(lambda: LanguageModel(layers=1, width=8), SET_UPS[name])


@on_the_simulator
@pytest.mark.ranks(2)
def test_buffers_that_are_kept_serve_every_step_without_a_race():
    os.environ["ISOSHARD_KEEP_BUFFERS"] = "1"
    step = steady_step(model := assert_trains_as_plain(deep_model, {}))
    kept = isoshard.stats(model).peak_buffer_bytes
    at_rest = report_on(lambda: None).peak_bytes
    step()
    assert at_rest > kept == isoshard.stats(model).peak_buffer_bytes


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["full", "replicate", "offload"])
def test_large_units_train_as_plain_pytorch(name):
    assert_trains_as_plain(lambda: large_model(3), SET_UPS[name], dtype=None)


@pytest.mark.ranks(2)
def test_the_back_ends_own_sum_is_ordered_too():
    os.environ["ISOSHARD_REDUCTION"] = "native"  # Two terms have one sum.
    expected = reference.gradients(deep_model(), next_token_loss, token_batches(2))
    assert_same_bits(run_backwards(shard(deep_model(), {}, dtype=None), batches=token_batches(2)), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_on_autograds_thread(reentrant):
    def prepare(model):
        def run_blocks(x):
            for block in model.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

        model.run_blocks = run_blocks
        model.head.register_forward_hook(lambda *_: torch.autograd.set_multithreading_enabled(True) and None)

    assert_trains_as_plain(lambda: LanguageModel(width=8), {}, prepare=prepare)


@pytest.mark.ranks(2)
def test_a_failed_backward_is_tidied_up_before_its_caller_goes_on():
    def fail(_):
        raise ArithmeticError(threading.get_ident())

    model = shard(LanguageModel(width=8), {})
    stored = list(model.parameters())
    model.blocks[1].up.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
    with pytest.raises(ArithmeticError, match=str(threading.get_ident())):
        next_token_loss(model, token_batches()[0]).backward()
    assert list(map(id, model.parameters())) == list(map(id, stored))


@on_the_simulator
@pytest.mark.ranks(2)
def test_a_mesh_that_the_group_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="the mesh is on cpu, and its process group has no back end"):
        isoshard.fully_shard(LanguageModel(), mesh=DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["full", "offload"])
def test_a_hook_sees_a_finished_gradient(name):
    model, plain = shard(large_model(3), SET_UPS[name], dtype=None), large_model(3)

    def step(parameter):
        parameter.detach().sub_(parameter.grad)

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    gradients = reference.gradients(plain, next_token_loss, token_batches(2))
    next_token_loss(model, token_batches(2)[rank()]).backward()
    assert_same_bits(weights_of(model), {name: weight - gradients[name] for name, weight in weights_of(plain).items()})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["full", "offload"])
def test_shards_can_change_after_a_forward_that_drops_its_prefetch(name):
    def fail(*_):
        raise ArithmeticError

    model, tokens = shard(large_model(3), SET_UPS[name], dtype=None), token_batches(1)[0]
    with torch.no_grad():
        model(tokens)
        with model.blocks[0].up.register_forward_hook(fail), pytest.raises(ArithmeticError):
            model(tokens)
        for parameter in model.parameters():
            parameter.zero_()
        assert not model(tokens).any()


@pytest.mark.ranks(2)
def test_offloaded_shards_can_change_right_after_a_forward():
    model, tokens = shard(LanguageModel(width=8), OFFLOAD), token_batches(1)[0]
    with torch.no_grad():
        model(tokens)
        model.reshard()
        for parameter in model.parameters():
            parameter.zero_()
        assert not model(tokens).any()


@pytest.mark.ranks(2)
def test_offloaded_shards_and_gradients_are_pinned():
    model = shard(LanguageModel(layers=1), OFFLOAD)
    run_backwards(model, batches=token_batches(2))
    assert all(p.to_local().is_pinned() and p.grad.to_local().is_pinned() for p in model.parameters())


def steady_step(model, max_norm=None):
    """Gives a function that takes a step, after one to warm up."""
    optimizer, batch = isoshard.AdamW(model.parameters()), token_batches(ranks())[rank()]

    def step():
        next_token_loss(model, batch).backward()
        optimizer.step(max_norm=max_norm)
        optimizer.zero_grad()

    step()
    return step


def report_on(action):
    assert simulator.take_report().races == []
    action()
    report = simulator.take_report()
    assert report.races == []
    return report


@on_the_simulator
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["full", "zero2", "replicate"])
def test_the_host_never_waits_in_a_steady_step_but_once_to_clip(name):
    model = shard(LanguageModel(width=8), SET_UPS[name])
    assert report_on(steady_step(model)).host_waits == 0
    assert report_on(steady_step(model, max_norm=1.0)).host_waits == 1


@pytest.mark.devices("cuda")
@pytest.mark.ranks(1, 2)
def test_cuda_sees_no_wait_in_a_steady_step():
    step = steady_step(shard(LanguageModel(), {}))
    torch.cuda.set_sync_debug_mode("error" if torch.distributed.get_backend() == "nccl" else "default")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_the_simulator
@pytest.mark.ranks(2)
def test_gathers_exchanges_and_collectives_each_have_a_stream_that_overlaps_the_computing():
    report = report_on(steady_step(shard(large_model(), {}, dtype=None)))
    assert len(report.operators) == 4
    assert len(report.overlapped) == 3 and min(report.overlapped.values()) > 100


@on_the_simulator
@pytest.mark.ranks(2)
def test_prefetch_is_bounded_and_takes_no_more_memory_than_fsdp2():
    def passing_bytes(library, layers):
        """The peak of a backward, over what stays between steps."""
        model, batch = shard(large_model(layers), {}, library, None), token_batches(2)[rank()]
        next_token_loss(model, batch).backward()
        at_rest = report_on(lambda: None).peak_bytes
        return report_on(lambda: next_token_loss(model, batch).backward()).peak_bytes - at_rest

    unit = sum(parameter.nbytes for parameter in large_model(1).blocks.parameters())
    shallow, deep, stock = passing_bytes(isoshard, 4), passing_bytes(isoshard, 8), passing_bytes(fsdp, 8)
    assert deep < shallow + unit / 2 and deep <= stock, (shallow / unit, deep / unit, stock / unit)


@on_the_simulator
@pytest.mark.ranks(0)
def test_the_simulator_finds_what_a_gpu_might_get_wrong():
    side, main, values = torch.Stream(device()), torch.accelerator.current_stream(), torch.ones(4)
    with side:
        values.add_(1)
    assert any("races with" in race for race in simulator.take_report().races)

    torch.accelerator.synchronize()
    with side:
        values.sum()
    del values
    torch.ones(4)
    assert "may still be in use" in simulator.take_report().races[0]

    main.wait_stream(side)
    host = torch.zeros(4, device="cpu").pin_memory().copy_(torch.ones(4), non_blocking=True)
    assert host.isnan().all()
    torch.accelerator.synchronize()
    assert host.eq(1).all()
    host.to(device(), non_blocking=True)
    host.zero_()
    torch.accelerator.synchronize()
    assert simulator.take_report().races == ["the host wrote to memory being copied"]
