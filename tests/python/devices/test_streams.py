"""The accelerator path. On the simulator, the cluster fails any test in which two streams race."""

import os
import threading

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
import simulator
from checks import assert_same_bits, device, rank, run_backwards, weights_of
from models import LanguageModel, next_token_loss, token_batches
from on_devices import (
    OFFLOAD,
    SET_UPS,
    assert_trains_as_plain,
    deep_model,
    large_model,
    on_the_simulator,
    report_on,
    shard,
    steady_step,
)

pytestmark = pytest.mark.devices(simulator.DEVICE, "cuda")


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
    """As when C++ starts the backward."""

    def backward(loss):
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )

    def prepare(model):
        def run_blocks(x):
            for block in model.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

        model.run_blocks = run_blocks

    assert_trains_as_plain(lambda: LanguageModel(width=8), {}, prepare=prepare, backward=backward)


@pytest.mark.ranks(2)
def test_only_backwards_through_a_unit_lose_autograds_threads():
    def thread_that_runs(loss):
        threads = []
        loss.register_hook(lambda _: threads.append(threading.get_ident()))
        loss.backward()
        return threads[0]

    ours, plain, batch = shard(LanguageModel(width=8), {}), LanguageModel(width=8), token_batches()[0]
    assert thread_that_runs(next_token_loss(ours, batch)) == threading.get_ident()
    assert thread_that_runs(next_token_loss(plain, batch)) != threading.get_ident()
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["full", "replicate", "offload"])
def test_each_step_may_run_on_another_stream(name):
    def move_to_a_new_stream():
        stream = torch.Stream(device())
        stream.wait_stream(torch.accelerator.current_stream())
        torch.accelerator.set_stream(stream)

    usual = torch.accelerator.current_stream()
    try:
        assert_trains_as_plain(lambda: LanguageModel(width=8), SET_UPS[name], before_step=move_to_a_new_stream, steps=4)
    finally:
        torch.accelerator.synchronize()
        torch.accelerator.set_stream(usual)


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


@on_the_simulator
@pytest.mark.ranks(1, 2)
def test_the_host_waits_once_in_a_forward_with_offload():
    model, tokens = shard(deep_model(), OFFLOAD), token_batches(1)[0]
    with torch.no_grad():
        model(tokens)
        assert report_on(lambda: model(tokens)).host_waits == 1


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("first_write", [0, 2])
def test_a_forward_that_changes_offloaded_shards_after_their_turn_is_right_or_stops(first_write):
    plain, model, tokens = (
        LanguageModel(width=8),
        shard(LanguageModel(width=8), OFFLOAD, dtype=None),
        token_batches(1)[0],
    )
    with torch.no_grad():
        for _ in range(first_write):
            model(tokens)
        for each in (plain, model):
            each.head.register_forward_pre_hook(lambda *_, each=each: (each.blocks[0].up.weight.mul_(0.5), None)[1])
        if first_write:
            plain(tokens)
            with pytest.raises(RuntimeError, match="shards of unit 'blocks.0' changed during the model's forward"):
                model(tokens)
            simulator.take_report() if device() == simulator.DEVICE else None  # It has seen that race too.
        for _ in range(3):
            assert torch.equal(model(tokens), plain(tokens))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("starts_on", [None, "meta"])
def test_offloaded_shards_and_gradients_are_pinned(starts_on):
    model = shard(LanguageModel(layers=1).to(starts_on), OFFLOAD)
    if starts_on == "meta":
        for parameter in model.to_empty(device="cpu").parameters():
            assert parameter.to_local().is_pinned()
            torch.nn.init.constant_(parameter, 0.1)
    run_backwards(model, batches=token_batches(2))
    assert all(p.to_local().is_pinned() and p.grad.to_local().is_pinned() for p in model.parameters())


@on_the_simulator
@pytest.mark.ranks(2)
def test_gathers_and_exchanges_each_have_a_stream_that_overlaps_the_computing_and_carries_their_collectives():
    report = report_on(steady_step(shard(large_model(), {}, dtype=None)))
    assert len(report.operators) == 3
    assert len(report.overlapped) == 2 and min(report.overlapped.values()) > 100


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
