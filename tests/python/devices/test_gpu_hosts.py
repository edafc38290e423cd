"""Accelerators on several hosts. The hosts are so in name only, but the groups and the routes are the real ones."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import isoshard
import reference
import simulator
from checks import assert_same_bits, device, rank, ranks
from hosts import name_hosts
from models import LanguageModel, Perceptron, feature_batches, next_token_loss, square_loss, token_batches
from on_devices import shard

pytestmark = pytest.mark.devices(simulator.DEVICE, "cuda")


def collectives_in(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return [event.name.replace("_", "") for event in profile.events() if event.name.startswith("c10d::")]


def start_again_bound_to_the_device(store):
    place, backend = {"rank": rank(), "world_size": ranks()}, dist.get_backend()
    dist.barrier()
    dist.destroy_process_group()
    own = torch.device(device(), torch.accelerator.current_device_index())
    dist.init_process_group(backend, store.as_uri(), device_id=own, **place)
    return own


@pytest.mark.ranks(5)
def test_some_ranks_of_a_world_that_is_bound_to_devices_can_train_on_two_hosts(tmp_path):
    """As a stage of a pipeline does under Lightning."""
    own = start_again_bound_to_the_device(tmp_path / "store")
    name_hosts(2)
    mesh, batches = DeviceMesh(device(), [0, 1, 2, 3]), feature_batches(4)
    if rank() < 4:
        isoshard.set_gradient_reduce_sum(model := isoshard.fully_shard(Perceptron(), mesh=mesh))
        isoshard.set_reduction_tree(model, (2,))
        square_loss(model, batches[rank()]).backward()
        expected = reference.gradients_on_tree(Perceptron(), square_loss, batches, (2,))
        assert_same_bits({name: p.grad.full_tensor() for name, p in model.named_parameters()}, expected)
    assert dist.group.WORLD.bound_device_id == own


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("shrink", "levels"), [(1, 1), (64, 2)])
def test_a_gather_has_two_levels_only_among_hundreds_of_gpus(shrink, levels):
    os.environ["ISOSHARD_SHRINK"] = str(shrink)  # Four ranks then stand for 256.
    name_hosts(2)
    plain, model, batch = Perceptron(), isoshard.fully_shard(Perceptron()), feature_batches(1)[0]
    assert_same_bits({"output": model(batch)}, {"output": plain(batch)})
    model.reshard()
    assert len(collectives_in(model.unshard)) == levels


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("fan_in", "groups"), [((), 1), ((2,), 2)])
@pytest.mark.sampled(2)
def test_the_groups_of_the_route_are_connected_before_there_are_activations(fan_in, groups):
    name_hosts(2)
    model, batch = shard(LanguageModel(width=8), {}), token_batches(4)[rank()]
    isoshard.set_reduction_tree(model, fan_in)
    assert sum("alltoall" in name for name in collectives_in(model.unshard)) == groups
    assert not any("alltoall" in name for name in collectives_in(lambda: next_token_loss(model, batch)))
