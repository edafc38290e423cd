"""A save that returns is whole, whoever else uses the folder and whenever it is called."""

import errno
import itertools
import os
import random
import shutil
import signal
import stat
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from checks import assert_same_bits, rank, run_backwards, weights_of, whole, wrap
from faults import before_file_operation
from isoshard._checkpoints import parts
from isoshard._checkpoints.regions import is_covered
from models import Perceptron, feature_batches, square_loss


def seed_in(folder, seeds=range(3)):
    """Of the model that the folder holds, whole."""
    isoshard.load(folder, model := Perceptron(seed=99))
    return next(s for s in seeds if all(map(torch.equal, model.parameters(), Perceptron(seed=s).parameters())))


def test_pieces_cover_a_tensor_exactly_when_a_count_of_its_elements_says_so():
    draw, outcomes = random.Random(0), set()
    for _ in range(2000):
        shape = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
        cuts = [sorted({0, size, draw.randint(0, size)}) for size in shape]
        boxes = [list(box) for box in itertools.product(*map(itertools.pairwise, cuts))]
        for _ in range(draw.randint(0, 2)):
            boxes.pop(draw.randrange(len(boxes))) if boxes and draw.random() < 0.5 else None
            boxes += [[sorted(draw.choices(range(size + 2), k=2)) for size in shape]] * draw.randint(0, 1)
        counts = torch.zeros([size + 1 for size in shape])
        for box in boxes:
            counts[tuple(slice(*edges) for edges in box)] += 1
        counts[tuple(map(slice, shape))] -= 1
        chunks = [
            ChunkStorageMetadata(torch.Size(a for a, _ in box), torch.Size(b - a for a, b in box)) for box in boxes
        ]
        outcomes.add(outcome := is_covered(TensorStorageMetadata(TensorProperties(), torch.Size(shape), chunks)))
        assert outcome == (not counts.any()), (shape, boxes)
    assert outcomes == {False, True}


def save_after_the_group_is_gone(folder, renumbers):
    isoshard.save(folder / "run", wrap(Perceptron()))
    model, place = wrap(Perceptron(seed=1)), rank()
    dist.barrier()
    dist.destroy_process_group()
    if renumbers:
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=1 - place, world_size=2)
    with pytest.raises(RuntimeError, match="before destroy_process_group"):
        isoshard.save(folder / "run", model)
    if not renumbers:
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder / f"stock{place}", no_dist=True)


@pytest.mark.parametrize("renumbers", [False, True])
def test_a_save_after_the_ranks_have_parted_is_refused_and_so_is_a_load_of_one(cluster, tmp_path, renumbers):
    cluster.run(save_after_the_group_is_gone, 2, folder=tmp_path, renumbers=renumbers)
    assert seed_in(tmp_path / "run") == 0
    if not renumbers:
        with pytest.raises(RuntimeError, match="do not hold each of its elements once"):
            seed_in(tmp_path / "stock0")


def save_after_renumbering(folder):
    def trained():
        model = wrap(Perceptron(seed=1), dtype=None)
        optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.5)
        run_backwards(model, square_loss, feature_batches(2))
        optimizer.step()
        return model, optimizer

    isoshard.save(folder / "before", *(old := trained()))
    place, stale = rank(), next(old[0].parameters()).detach()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=1 - place, world_size=2)
    model, optimizer = trained()
    isoshard.save(folder / "after", model, optimizer)
    with pytest.raises(RuntimeError, match="mesh of an earlier process group"):
        isoshard.save(folder / "after", model, extra=[stale])
    isoshard.load(folder / "before", resumed := wrap(Perceptron(seed=2)))
    assert_same_bits(weights_of(resumed), weights_of(Perceptron(seed=1)))


def test_ranks_that_were_renumbered_save_and_load_each_shard_in_its_place(cluster, tmp_path):
    cluster.run(save_after_renumbering, 2, folder=tmp_path)
    plain, model = Perceptron(seed=1), Perceptron(seed=9)
    for batch in feature_batches(2):
        square_loss(plain, batch).backward()
    isoshard.load(tmp_path / "after", model, optimizer := torch.optim.SGD(model.parameters(), momentum=0.5))
    assert_same_bits(weights_of(model), weights_of(plain))
    momenta = {name: optimizer.state[p]["momentum_buffer"] for name, p in model.named_parameters()}
    assert_same_bits(momenta, {name: p.grad for name, p in plain.named_parameters()})


def stage_of(seed, wraps=True, renames=True):
    """Stage 0 has the first block, and stage 1 the others."""
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    place, blocks = mesh["pp"].get_local_rank(), Perceptron(seed=seed).blocks
    own = {str(n - (0 if renames else place)): blocks[n] for n in ([0], [1, 2])[place]}
    for block in own.values() if wraps else ():
        isoshard.fully_shard(block, mesh=mesh["dp"])
    model = nn.ModuleDict({"blocks": nn.ModuleDict(own)})
    return model, torch.optim.SGD(model.parameters(), 0.5**seed, momentum=0.5), place


def save_stages(folder, wraps):
    for seed in range(3):
        model, optimizer, place = stage_of(seed, wraps)
        for parameter in model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = -parameter.detach()
        time.sleep(0.3 * (place == seed % 2))
        isoshard.save(folder, model, optimizer, seed)
        # A save that replaces a checkpoint returns only when every stage's part is in force.
        if seed and wraps:
            assert_stage_loads(folder, seed, wraps)
        dist.barrier()
    assert_stage_loads(folder, 2, wraps)


def assert_stage_loads(folder, seed, wraps):
    model, optimizer, _ = stage_of(9, wraps)
    assert isoshard.load(folder, model, optimizer) == seed and optimizer.param_groups[0]["lr"] == 0.5**seed
    for name, parameter in model.named_parameters():
        expected = Perceptron(seed=seed).get_parameter(name)
        assert torch.equal(whole(parameter), expected)
        assert torch.equal(whole(optimizer.state[parameter]["momentum_buffer"]), -expected)


@pytest.mark.parametrize("count, wraps", [(4, True), (2, True), (2, False)])
def test_pipeline_stages_make_one_checkpoint_that_the_whole_model_loads_too(cluster, tmp_path, count, wraps):
    cluster.run(save_stages, count, folder=tmp_path, wraps=wraps)
    assert len(list(tmp_path.iterdir())) == count + 2
    model = Perceptron(seed=9)
    isoshard.load(tmp_path, model, optimizer := torch.optim.SGD(model.parameters(), momentum=0.5))
    assert_same_bits(weights_of(model), weights_of(Perceptron(seed=2)))
    assert all(torch.equal(optimizer.state[p]["momentum_buffer"], -p) for p in model.parameters())


@pytest.mark.ranks(2, transports=["shm"])
def test_a_stage_alone_may_save_but_erases_no_other(tmp_path):
    os.environ["ISOSHARD_TIMEOUT"] = "0.5"
    isoshard.save(tmp_path / "whole", Perceptron())
    model, _, place = stage_of(1)
    if place == 0:
        for _ in range(2):
            isoshard.save(tmp_path / "own", model)
        isoshard.load(tmp_path / "own", model)
        with pytest.raises(RuntimeError, match="holds 'blocks.1.0.weight', which ranks .0. lack"):
            isoshard.save(tmp_path / "whole", model)
    dist.barrier()
    assert seed_in(tmp_path / "whole") == 0


@pytest.mark.ranks(2, transports=["shm"])
def test_stages_that_use_the_same_names_are_refused(tmp_path):
    model, _, place = stage_of(0, renames=False)
    if place == 0:
        isoshard.save(tmp_path, model)
    dist.barrier()
    if place == 1:
        with pytest.raises(RuntimeError, match="different values under the one name 'blocks.0.0.weight'"):
            isoshard.save(tmp_path, model)


class LastingStore(dist.Store):
    """It keeps isoshard's keys from one attempt to the next. With Gloo's own, ranks would dial the old addresses."""

    def __init__(self, store, attempt):
        super().__init__()
        self._store, self._attempt = store, attempt

    def _place_of(self, key):
        return key if "isoshard/" in key else f"{self._attempt}/{key}"

    def set(self, key, value):
        self._store.set(self._place_of(key), value)

    def get(self, key):
        return self._store.get(self._place_of(key))

    def add(self, key, value):
        return self._store.add(self._place_of(key), value)

    def compare_set(self, key, expected, desired):
        return self._store.compare_set(self._place_of(key), expected, desired)

    def wait(self, keys, *timeout):
        self._store.wait(list(map(self._place_of, keys)), *timeout)


def save_stages_in_three_attempts(folder):
    """As under torchrun, the store outlives each attempt, and each host counts the restarts that it has seen."""
    place = as_a_job_of_its_own()
    store = dist.FileStore(str(folder / "store"), -1)
    for attempt in range(3):
        os.environ.update(TORCHELASTIC_RESTART_COUNT=str(place), ISOSHARD_TIMEOUT="10")
        parts._saves.clear()  # A restarted process has saved nothing.
        dist.init_process_group("gloo", store=(lasting := LastingStore(store, attempt)), rank=place, world_size=2)
        model = stage_of(attempt)[0]
        isoshard.save(folder / "run", model)
        dist.barrier()
        assert seed_in(folder / "run") == attempt
        dist.barrier()
        dist.destroy_process_group()
        del lasting  # Torch does not keep a Python store alive.


def test_stages_on_hosts_that_count_restarts_differently_save_together(cluster, tmp_path):
    cluster.run(save_stages_in_three_attempts, 2, folder=tmp_path)


def as_a_job_of_its_own():
    place = rank()
    dist.barrier()
    dist.destroy_process_group()
    return place


def save_and_load_at_once(folder):
    place = as_a_job_of_its_own()
    for _ in range(25):
        isoshard.save(folder, Perceptron(seed=place)) if place else None
        seed_in(folder)


@pytest.mark.slow
def test_two_jobs_and_a_reader_always_find_a_whole_checkpoint(cluster, tmp_path):
    isoshard.save(tmp_path, Perceptron())
    cluster.run(save_and_load_at_once, 3, folder=tmp_path)
    isoshard.save(tmp_path, Perceptron())
    assert len(list(tmp_path.iterdir())) == 3


def save_in_the_middle_of_a_load(folder):
    def save():
        if (child := os.fork()) == 0:
            try:
                isoshard._checkpoints.signals._under_way.what = None  # The child is another job.
                isoshard.save(folder, Perceptron(seed=1))
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    seen = set()
    for point in itertools.count():
        isoshard.save(folder, Perceptron())
        with before_file_operation(point, save) as operations:
            seen.add(seed_in(folder))
        if next(operations) <= point:
            return seen


def test_a_load_survives_a_save_at_any_of_its_file_operations(cluster, tmp_path):
    assert cluster.run(save_in_the_middle_of_a_load, 0, folder=tmp_path) == [{0, 1}]


@pytest.mark.ranks(2, transports=["shm"])
def test_ranks_may_load_copies_of_one_checkpoint_but_not_different_ones(tmp_path):
    for seed in range(2):
        isoshard.save(tmp_path / str(seed), wrap(Perceptron(seed=seed)))
    with pytest.raises(RuntimeError, match="ranks are loading different checkpoints"):
        isoshard.load(tmp_path / str(rank()), model := wrap(Perceptron(seed=9)))
    copy = shutil.copytree(tmp_path / "0", tmp_path / f"copy{rank()}")
    isoshard.load(copy, model)
    assert_same_bits(weights_of(model), weights_of(Perceptron()))
    for file in copy.glob("__1_*") if rank() else ():
        file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(RuntimeError, match="copy1/__1_.* was altered"):
        isoshard.load(copy, model)


def test_a_save_removes_the_checkpoint_that_it_replaces_and_nothing_else(tmp_path):
    dcp.save({"model": Perceptron().state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    own = {"__0_0.backup.distcp", "__0_0.0123456789ab.distcp", "notes.txt", "isoshard-manifest.backup.json"}
    (tmp_path / ".isoshard-staging-notes").mkdir()
    for name in own:
        (tmp_path / name).write_text("mine")
    for seed in (1, 2):
        isoshard.save(tmp_path, Perceptron(seed=seed))
        names = {file.name for file in tmp_path.iterdir()}
        assert own < names and len(names - own) == 1 + 3 and seed_in(tmp_path) == seed


def test_a_save_keeps_another_programs_metadata(tmp_path):
    (tmp_path / ".metadata").write_text("mine")
    with pytest.raises(RuntimeError, match="is not a checkpoint's"):
        isoshard.save(tmp_path, Perceptron())
    assert os.listdir(tmp_path) == [".metadata"] and (tmp_path / ".metadata").read_text() == "mine"


@pytest.mark.parametrize("failure", [errno.EINVAL, errno.EIO])
def test_a_file_system_may_lack_fsync_and_locks_but_not_fail(tmp_path, monkeypatch, failure):
    def fail(descriptor, *_):
        if failure == errno.EINVAL or stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(failure, os.strerror(failure))

    isoshard.save(tmp_path, Perceptron())
    monkeypatch.setattr("os.fsync", fail)
    if failure == errno.EINVAL:
        monkeypatch.setattr("fcntl.flock", fail)
        isoshard.save(tmp_path, Perceptron(seed=1))
    else:
        with pytest.raises(RuntimeError, match="Input/output error"):
            isoshard.save(tmp_path, Perceptron(seed=1))
    assert seed_in(tmp_path) == (failure == errno.EINVAL)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", ["full", "replicate"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_save_from_a_signal_handler_has_the_stored_weights(tmp_path, strategy, phase):
    def strike(*_):
        signal.raise_signal(signal.SIGUSR1)

    def hook(module, inputs, output):
        strike() if phase == "forward" else output.register_hook(strike)

    model = wrap(Perceptron(seed=1), strategy)
    expected = run_backwards(model, square_loss, feature_batches(2))
    model.zero_grad()
    signal.signal(signal.SIGUSR1, lambda *_: isoshard.save(tmp_path, model))
    model.blocks[1][0].register_forward_hook(hook)
    assert_same_bits(run_backwards(model, square_loss, feature_batches(2)), expected)
    assert seed_in(tmp_path) == 1


class Interrupted(torch.optim.SGD):
    def step(self):
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_signal_that_finds_the_weights_of_two_steps_saves_nothing(tmp_path):
    model = wrap(Perceptron())
    signal.signal(signal.SIGUSR1, lambda number, frame: isoshard.save(tmp_path, model))
    with pytest.raises(RuntimeError, match="interrupted the step of Interrupted.*Set a flag"):
        Interrupted(model.parameters()).step()
    if rank():
        torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="some ranks before the optimizer's step"):
        signal.raise_signal(signal.SIGUSR1)
    assert not list(tmp_path.iterdir())


def test_a_load_during_a_forward_changes_nothing(tmp_path):
    isoshard.save(tmp_path, Perceptron(seed=1))
    model = wrap(Perceptron())
    model.blocks[1].register_forward_hook(lambda *_: isoshard.load(tmp_path, model))
    with pytest.raises(RuntimeError, match="Load between steps"):
        model(feature_batches(1)[0])
    assert_same_bits(weights_of(model), weights_of(Perceptron()))
