"""Whatever stops a save, the folder holds the old checkpoint or the new one."""

import itertools
import os
import resource
import shutil
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import isoshard
from checks import rank, weights_of, wrap
from cluster import Died
from faults import before_file_operation


def model_of(version):
    model = wrap(nn.Sequential(*(nn.Linear(16, 16) for _ in range(1))))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(version)
    return model


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def save_version(folder, version, killed_at=None, victim=0):
    """The victim kills itself just before its file operation with that number. Returns how many it made."""
    model = model_of(version)
    with before_file_operation(killed_at if rank() == victim else None, kill) as operations:
        try:
            isoshard.save(folder, model, extra=version)
        except RuntimeError:
            assert killed_at is not None and rank() != victim
    return next(operations)


def version_in(folder):
    """Loads with both loaders, and checks that the checkpoint is all of one version."""
    model, stock = model_of(-1), {"model": {"0.bias": torch.zeros(16)}}
    version = isoshard.load(folder, model)
    dcp.load(stock, checkpoint_id=folder, no_dist=True)
    assert all((tensor == version).all() for tensor in [*weights_of(model).values(), stock["model"]["0.bias"]])
    return version


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_save_killed_at_any_file_operation_loses_nothing(cluster, tmp_path, is_thorough):
    """Each save starts from what the last one left, so tidying up is killed too."""
    save_version(tmp_path, 0)
    kills, current, kept_old, took_new = 0, 0, 0, 0
    stride = 1 if is_thorough else 4
    for point in itertools.count(0, stride):
        (result,) = cluster.run(save_version, 0, may_die=True, folder=tmp_path, version=point + 1, killed_at=point)
        found = version_in(tmp_path)
        assert found in (current, point + 1)
        if result is not Died:
            break
        kills, kept_old, took_new = kills + 1, kept_old + (found == current), took_new + (found != current)
        current = found
    assert kills >= 50 // stride and kept_old and took_new and found == point + 1
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("victim", [0, 1])
def test_either_of_two_ranks_can_be_killed(cluster, tmp_path, victim):
    cluster.run(save_version, 2, folder=tmp_path / "old", version=0)
    shutil.copytree(tmp_path / "old", tmp_path / "counted")
    operations = cluster.run(save_version, 2, folder=tmp_path / "counted", version=1, victim=victim)[victim]
    for point in range(0, operations, operations // 6):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(point))
        options = {"folder": folder, "version": 1, "killed_at": point, "victim": victim}
        assert cluster.run(save_version, 2, may_die=True, timeout=60, **options)[victim] is Died
        assert version_in(folder) in (0, 1)


def save_with_little_room(folder, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model = model_of(1)
    try:
        if rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        with pytest.raises(RuntimeError) as error:
            isoshard.save(folder, model, extra=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return str(error.value)


@pytest.mark.parametrize("room", [0, 3000])
def test_running_out_of_room_is_an_error_on_every_rank_and_leaves_no_litter(cluster, tmp_path, room):
    save_version(tmp_path, 0)
    before = sorted(tmp_path.iterdir())
    for error in cluster.run(save_with_little_room, 2, folder=tmp_path, room=room):
        assert "File too large" in error and "still loads" in error
    assert version_in(tmp_path) == 0 and sorted(tmp_path.iterdir()) == before
