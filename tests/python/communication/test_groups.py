"""The engine's own channel, and what it does with the user's process groups."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import isoshard
import reference
from checks import assert_same_bits, device, rank, ranks, run_backwards, wrap
from hosts import name_hosts, send_through_gloo
from models import Perceptron, feature_batches, square_loss


def calls_on(groups):
    return [group._get_sequence_number_for_group() for group in groups]


@pytest.mark.devices("cpu")
@pytest.mark.ranks(4, transports=["c10d"])
@pytest.mark.parametrize("reduction", ["ordered", "native"])
def test_hsdp_and_its_rounds_leave_the_world_group_alone(reduction):
    send_through_gloo()
    os.environ["ISOSHARD_REDUCTION"] = reduction
    mesh, model = init_device_mesh("cpu", (2, 2)), Perceptron()
    for module in [*model.blocks, model]:
        isoshard.fully_shard(module, mesh=mesh)
    groups = [dist.group.WORLD, *mesh.get_all_groups()]
    before = calls_on(groups)
    square_loss(model, feature_batches(4)[rank()]).backward()
    world, between_replicas, within_replica = (now - then for now, then in zip(calls_on(groups), before, strict=True))
    assert world == 0 and within_replica >= 3 * 3 and between_replicas == 3 * (2 if reduction == "ordered" else 1)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["c10d"])
def test_exact_sums_on_the_cpu_use_no_collective():
    model = wrap(Perceptron(), dtype=None)
    square_loss(model, feature_batches(2)[rank()]).backward()
    before = calls_on([dist.group.WORLD])
    isoshard.clip_grad_norm_(model.parameters(), 1.0)
    assert calls_on([dist.group.WORLD]) == before


@pytest.mark.ranks(5, transports=["c10d"])
def test_a_group_that_the_engine_makes_on_some_ranks_disturbs_no_later_one():
    mesh = DeviceMesh(device(), [[0, 1], [2, 3]])
    if rank() < 4:
        model = Perceptron()
        isoshard.set_gradient_reduce_sum(isoshard.fully_shard(model, mesh=mesh))
        square_loss(model, feature_batches(4)[rank()]).backward()
        expected = reference.gradients(Perceptron(), square_loss, feature_batches(4))
        assert_same_bits({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group(list(range(5))))
    assert total.item() == 5
    if rank() < 4:
        dist.barrier(dist.new_group([0, 1, 2, 3], use_local_synchronization=True))


@pytest.mark.ranks(4, transports=["c10d"])
def test_the_engine_makes_its_groups_after_the_user_has_made_one_for_some_ranks():
    dist.new_group([0, 2])
    name_hosts(2)
    model, batches = wrap(Perceptron(), dtype=None), feature_batches(4)
    isoshard.set_reduction_tree(model, (2,))
    expected = reference.gradients_on_tree(Perceptron(), square_loss, batches, (2,))
    assert_same_bits(run_backwards(model, square_loss, batches), expected)


def tcp_states():
    """Of this process's sockets, by inode. `0A` is listening."""
    own = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            own.add(os.readlink(link))
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    return {row[9]: row[3] for row in rows if f"socket:[{row[9]}]" in own}


@pytest.mark.devices("cpu")
@pytest.mark.ranks(6, transports=["c10d"])
def test_a_rank_keeps_few_sockets_and_none_that_listens():
    send_through_gloo()
    before = tcp_states()
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"  # Ranks on one host need none.
    model = wrap(Perceptron(), dtype=None)
    new = [state for inode, state in tcp_states().items() if inode not in before]
    assert 1 <= len(new) <= ranks().bit_length() and "0A" not in new
    expected = reference.gradients(Perceptron(), square_loss, feature_batches(6))
    assert_same_bits(run_backwards(model, square_loss, feature_batches(6)), expected)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(4, transports=["c10d"])
@pytest.mark.parametrize("ranks_per_host", [4, 2])
def test_cpu_tensors_go_round_gloo_unless_its_transport_was_chosen(ranks_per_host):
    """The layers are larger than a socket's buffers."""
    os.environ.pop("GLOO_DEVICE_TRANSPORT", None)
    name_hosts(ranks_per_host)

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(6, 2500), torch.nn.Linear(2500, 2501))

    model = isoshard.auto_shard(build())
    isoshard.set_gradient_reduce_sum(model)
    expected = reference.gradients(build(), square_loss, feature_batches(4))
    assert_same_bits(run_backwards(model, square_loss, feature_batches(4)), expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        square_loss(model, feature_batches(4)[rank()]).backward()
    assert not [event for event in profile.events() if event.name.startswith("c10d::")]


@pytest.mark.ranks(3, transports=["c10d"])
def test_messages_larger_than_a_sockets_buffers_cross():
    engine = wrap(Perceptron())._isoshard_unit.engine
    assert engine.share("a test", bytes([rank()]) * 6_000_000) == [bytes([each]) * 6_000_000 for each in range(3)]


@pytest.mark.ranks(4)
def test_a_model_on_two_meshes_prefetches_and_replays_on_both():
    pairs, model = init_device_mesh(device(), (2, 2), mesh_dim_names=("outer", "pair"))["pair"], Perceptron(layers=6)
    for index, block in enumerate(model.blocks):
        isoshard.fully_shard(block, mesh=pairs if index % 2 else None)
    isoshard.set_gradient_reduce_sum(isoshard.fully_shard(model))
    batches = feature_batches(4)
    over_all = reference.gradients(Perceptron(layers=6), square_loss, batches)
    over_pair = reference.gradients(Perceptron(layers=6), square_loss, batches[rank() // 2 * 2 :][:2])
    expected = {name: (over_pair if int(name.split(".")[1]) % 2 else over_all)[name] for name in over_all}
    for _ in range(4):
        model.zero_grad()
        before = isoshard.stats(model).rounds
        assert_same_bits(run_backwards(model, square_loss, batches), expected)
    assert isoshard.stats(model).rounds - before == 2 * 2
