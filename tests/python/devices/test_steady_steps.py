"""A steady step never makes the host wait, and has what a CUDA graph needs."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import isoshard
import simulator
from checks import assert_same_bits, device, rank, ranks, weights_of
from models import LanguageModel, next_token_loss, token_batches
from on_devices import SET_UPS, assert_trains_as_plain, on_the_simulator, report_on, shard, steady_step

pytestmark = pytest.mark.devices(simulator.DEVICE, "cuda")


def assert_never_waits(step):
    if device() == simulator.DEVICE:
        assert report_on(step).host_waits == 0
        return
    if dist.get_backend() != "nccl":
        pytest.skip("Gloo waits for each transfer")
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["full", "zero2", "replicate"])
@pytest.mark.parametrize("kernels", ["auto", "aten"])
def test_the_host_never_waits_to_clip_and_update(name, kernels):
    os.environ["ISOSHARD_KERNELS"] = kernels
    model = shard(LanguageModel(layers=1, width=8), SET_UPS[name])
    assert_never_waits(steady_step(model, max_norm=1.0))
    assert_never_waits(steady_step(model, max_norm=1.0, capturable=True, lr=torch.tensor(1e-3)))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("weights_on", ["cpu", None])
def test_the_host_never_waits_for_the_losses(weights_on):
    model, tokens = shard(LanguageModel(layers=1, width=8), {}), token_batches(ranks())[rank()]
    optimizer, labels = isoshard.AdamW(model.parameters()), tokens[:, 1:].to(weights_on)

    def step():
        weights = [isoshard.loss_weights(labels, ignore_index=0)]
        loss, experts = isoshard.StepLoss(model, weights), isoshard.ExpertLosses(model, weights)
        logits = model(tokens[:, :-1]).float()
        total = loss.of(
            0, F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none").view_as(labels)
        )
        total = total + experts.load_balancing(0, [logits], [logits.topk(2).indices]) + experts.router_z(0, [logits])
        total.backward()
        isoshard.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    assert_never_waits(step)


@pytest.mark.ranks(2)
def test_a_bad_weight_or_choice_on_one_device_is_nan_at_once_and_an_error_when_read():
    model = shard(LanguageModel(layers=1, width=8), {})
    loss = isoshard.StepLoss(model, [torch.tensor([1, -100 * rank()])])
    assert loss.of(0, torch.ones(2)).isnan()
    with pytest.raises(RuntimeError, match="a loss weight is negative"):
        loss.value()
    experts = isoshard.ExpertLosses(model, [torch.ones(2)])
    assert experts.load_balancing(0, [torch.ones(2, 3)], [torch.tensor([0, 3 * rank()])]).isnan()
    with pytest.raises(RuntimeError, match="expert numbers that the logits do not have"):
        experts.load_balancing_value()


def watch_addresses(model):
    """For each layer, where its weight was in each forward. Holding the storage stops the allocator from reusing it."""
    seen = {}

    def note(layer, _):
        seen.setdefault(layer, []).append(
            (layer.weight.data_ptr(), torch.empty(layer.weight.nbytes * 20, dtype=torch.uint8))
        )

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(note)
    return lambda: [{address for address, _ in notes} for notes in seen.values()]


@pytest.mark.devices(simulator.DEVICE, "cuda", "cpu")
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["full", "zero2"])
def test_kept_storage_has_one_address_and_fresh_values(name):
    watches = []

    def prepare(model):
        model.set_keep_unsharded_storage(True)
        watches.append(watch_addresses(model))

    assert_trains_as_plain(lambda: LanguageModel(width=8), SET_UPS[name], prepare=prepare, steps=3)
    assert {len(addresses) for addresses in watches[0]()} == {1}


@pytest.mark.ranks(1, 3)
def test_gathered_parameters_are_aligned_as_torchs_allocator_aligns_them():
    addresses = watch_addresses(model := shard(LanguageModel(), {}))
    steady_step(model)
    assert {address % 512 for address in set.union(*addresses())} == {0}


@pytest.mark.ranks(2)
def test_counting_steps_on_the_device_changes_no_bit_and_survives_a_checkpoint(tmp_path):
    def train(capturable, steps, load=False):
        model, batch = shard(LanguageModel(layers=1, width=8), {}), token_batches(2)[rank()]
        optimizer = isoshard.AdamW(model.parameters(), capturable=capturable)
        if load:
            isoshard.load(tmp_path, model, optimizer)
        for _ in range(steps):
            next_token_loss(model, batch).backward()
            optimizer.step(max_norm=1.0)
            optimizer.zero_grad()
        assert {state["step"].device.type for state in optimizer.state.values()} == {device() if capturable else "cpu"}
        return model, optimizer

    isoshard.save(tmp_path, *train(True, 2))
    assert_same_bits(weights_of(train(True, 1, load=True)[0]), weights_of(train(False, 3)[0]))


def capturable_step(model):
    model.set_keep_unsharded_storage(True)
    step = steady_step(model, max_norm=1.0, capturable=True)
    step()
    return step


@on_the_simulator
@pytest.mark.ranks(1, 2)
def test_a_step_leaves_no_stream_that_a_capture_would_find_unjoined():
    step = capturable_step(shard(LanguageModel(width=8), {}))
    torch.accelerator.synchronize()
    assert report_on(step).has_joined


@pytest.mark.devices("cuda")
@pytest.mark.ranks(1, 2)
def test_replaying_a_cuda_graph_gives_the_bits_of_eager_steps():
    if dist.get_backend() != "nccl":
        pytest.skip("Gloo cannot be captured")
    eager, captured, stream, graph = LanguageModel(), LanguageModel(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    step = capturable_step(shard(eager, {}))
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step = capturable_step(shard(captured, {}))
    with torch.cuda.graph(graph, stream=stream):
        step()
    for _ in range(3):
        graph.replay()
    assert_same_bits(weights_of(captured), weights_of(eager))
