"""`Checkpoints`: numbered steps, saves in the background, rotation, kills and preemption."""

import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import isoshard
from checks import assert_same_bits, rank, run_backwards, weights_of, whole, wrap
from cluster import Died
from faults import FILE_OPERATIONS
from isoshard._checkpoints.reader import Reader
from isoshard._wrap.runtime.ranks import Ranks
from models import LanguageModel, Perceptron
from test_checkpoint_folders import stage_of
from test_checkpoints import flip_a_bit
from test_interrupted_saves import kill, model_of, version_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def steps_in(folder):
    """A kill may leave an empty folder, which cannot be told from a user's."""
    return sorted(int(step.name[5:]) for step in folder.glob("step-*") if os.listdir(step))


def save_steps(folder, steps, resumes=False, **options):
    checkpoints = isoshard.Checkpoints(folder, signals=(), **options)
    if resumes:
        checkpoints.load_latest(model_of(0))
    for step in steps:
        checkpoints.save(step, model_of(step), extra=step)
    checkpoints.wait()


@contextlib.contextmanager
def before_background_operation(action):
    """`action` gets the number of each file operation of a thread that starts meanwhile."""
    operations = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_OPERATIONS:
            action(next(operations))

    threading.setprofile(watch)
    try:
        yield operations
    finally:
        threading.setprofile(None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_background_save_holds_its_own_step_while_training_goes_on_with_the_same_bits(tmp_path, strategy):
    def start():
        model = wrap(LanguageModel(layers=2, tied=True), strategy)
        return model, torch.optim.AdamW(model.parameters(), foreach=False)

    def train(model, optimizer):
        run_backwards(model)
        optimizer.step()
        optimizer.zero_grad()
        return {name: weight.clone() for name, weight in weights_of(model).items()}

    undisturbed = start()
    expected = [train(*undisturbed) for _ in range(4)]
    checkpoints, run, may_write = isoshard.Checkpoints(tmp_path, signals=()), start(), threading.Event()
    train(*run)
    for step in (1, 2):
        may_write.clear()
        with before_background_operation(lambda _: may_write.wait()):
            checkpoints.save(step, *run, extra := {"step": step})
            extra["step"] = None
            assert_same_bits(train(*run), expected[step])
        assert not (tmp_path / f"step-{step:08}/.metadata").exists()
        dist.barrier()
        may_write.set()
        checkpoints.wait()
    resumed = start()
    assert isoshard.Checkpoints(tmp_path, signals=()).load_latest(*resumed) == {"step": 2}
    assert_same_bits(weights_of(resumed[0]), expected[1])
    assert_same_bits(train(*resumed), expected[2])


def test_every_nth_step_is_saved_and_the_last_few_are_kept(tmp_path):
    checkpoints = isoshard.Checkpoints(tmp_path / "new", keep=2, every=5, signals=())
    assert checkpoints.load_latest(model_of(0)) is None and checkpoints.step is None
    for step in range(1, 18):
        checkpoints.save(step, model_of(step), extra=step, background=step != 10, force=step == 17)
        (tmp_path / "new/step-best").mkdir(parents=True, exist_ok=True)
    assert checkpoints.load_latest(model_of(0)) == checkpoints.step == 17
    assert sorted(os.listdir(tmp_path / "new")) == ["step-00000015", "step-00000017", "step-best"]
    assert version_in(tmp_path / "new/step-00000015") == 15


def test_a_step_that_is_being_read_or_is_linked_from_elsewhere_is_not_destroyed(tmp_path):
    save_steps(tmp_path / "other", [0])
    save_steps(tmp_path, [1], keep=1)
    (tmp_path / "step-00000000").symlink_to(tmp_path / "other/step-00000000")
    with Reader(tmp_path / "step-00000001", Ranks()):
        save_steps(tmp_path, [2], resumes=True, keep=1)
        assert steps_in(tmp_path) == [0, 1, 2]
    save_steps(tmp_path, [3], resumes=True, keep=1)
    assert steps_in(tmp_path) == [0, 3] and version_in(tmp_path / "other/step-00000000") == 0


@pytest.mark.ranks(2, transports=["shm"])
def test_a_damaged_step_is_passed_over_on_all_ranks_and_never_counts_as_kept(tmp_path):
    save_steps(tmp_path, [1, 2, 3, 4], keep=4)
    if rank() == 0:
        flip_a_bit(next(tmp_path.glob("*3/__1_*")))
        (tmp_path / "step-00000004/.metadata").unlink()
    dist.barrier()
    checkpoints, model = isoshard.Checkpoints(tmp_path, keep=2, signals=()), model_of(0)
    with pytest.warns(UserWarning) as caught:
        assert checkpoints.load_latest(model) == 2
    assert "is missing" in str(caught[0].message) and "was altered" in str(caught[1].message)
    checkpoints.save(5, model)
    checkpoints.wait()
    assert steps_in(tmp_path) == [2, 5]


def test_nothing_makes_a_run_start_again_silently(tmp_path):
    save_steps(tmp_path, [7])
    with pytest.raises(RuntimeError, match="already has step 7.*load_latest"):
        save_steps(tmp_path, [1])
    with pytest.raises(RuntimeError, match="the model has"):
        isoshard.Checkpoints(tmp_path, signals=()).load_latest(Perceptron())
    flip_a_bit(next(tmp_path.glob("*/.metadata")))
    with pytest.raises(RuntimeError, match="No checkpoint in .* is whole"):
        isoshard.Checkpoints(tmp_path, signals=()).load_latest(model_of(0))
    with pytest.raises(ValueError, match="keep is 0"):
        isoshard.Checkpoints(tmp_path, keep=0)


@pytest.mark.ranks(2, transports=["shm"])
def test_ranks_that_count_steps_differently_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"the steps \[0, 1\]"):
        save_steps(tmp_path, [rank()])


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("victim, room, call", [(0, 3000, "wait"), (1, 3000, "save"), (1, 0, "wait")])
def test_a_failure_in_the_background_is_raised_on_every_rank_by_the_next_call(tmp_path, victim, room, call):
    checkpoints, model = isoshard.Checkpoints(tmp_path, keep=1, signals=()), model_of(1)
    checkpoints.save(1, model, extra=1, background=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room if rank() == victim else limits[0], limits[1]))
        checkpoints.save(2, model)
        with pytest.raises(RuntimeError, match="File too large.*\nThe save to .*step-00000002 failed"):
            checkpoints.wait() if call == "wait" else checkpoints.save(3, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints.load_latest(model) == 1
    checkpoints.save(4, model)
    checkpoints.wait()
    assert os.listdir(tmp_path) == ["step-00000004"]


def test_a_failure_that_no_call_has_raised_fails_the_script(tmp_path):
    script = "import isoshard, resource, torch\nresource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))\n"
    script += "isoshard.Checkpoints('run').save(5, torch.nn.Linear(9, 9))"
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1 and "File too large" in ended.stderr and "step-00000005 failed" in ended.stderr


@pytest.mark.devices("cpu")
@pytest.mark.ranks(4, transports=["shm"])
def test_pipeline_stages_save_and_resume_one_series(tmp_path):
    checkpoints = isoshard.Checkpoints(tmp_path, keep=1, signals=())
    for seed in (1, 2):
        checkpoints.save(seed, *stage_of(seed)[:2], extra=seed)
    model, optimizer, _ = stage_of(9)
    assert checkpoints.load_latest(model, optimizer) == 2 and optimizer.param_groups[0]["lr"] == 0.25
    assert all(torch.equal(whole(p), Perceptron(seed=2).get_parameter(name)) for name, p in model.named_parameters())


def save_until_killed(folder, first, point, victim):
    """Each step that `wait` has reported complete leaves a mark."""
    checkpoints = isoshard.Checkpoints(folder, keep=1 + first % 2, signals=())
    checkpoints.load_latest(model_of(0))
    strike = before_background_operation(lambda number: kill() if number == point and rank() == victim else None)
    with strike as operations, contextlib.suppress(RuntimeError):
        for step in (first, first + 1):
            checkpoints.save(step, model_of(step), extra=step)
            checkpoints.wait()
            (folder / f"reported-{step}").touch()
    return next(operations)


@pytest.mark.slow
def test_seeded_kills_during_saves_and_rotation_lose_no_step_that_was_reported(cluster, tmp_path, is_thorough):
    """Each run starts from what the last one left."""
    draw, step, kills, outcomes = random.Random(0), 0, 0, set()
    counts = {n: cluster.run(save_until_killed, n, folder=tmp_path, first=2 * n, point=None, victim=0) for n in (0, 2)}
    while kills < (200 if is_thorough else 24):
        count = draw.choice([0, 0, 2])
        victim, first = draw.randrange(count or 1), max(step, 5) + 1
        # Half fall near the end, in the rotation.
        point = draw.choice(range(counts[count][victim])[draw.choice([0, -8]) :])
        options = {"first": first, "point": point, "victim": victim}
        kills += Died in cluster.run(save_until_killed, count, may_die=True, timeout=60, folder=tmp_path, **options)
        model = model_of(-1)
        step = isoshard.Checkpoints(tmp_path, signals=()).load_latest(model)
        assert step >= max(int(mark.name[9:]) for mark in tmp_path.glob("reported-*"))
        assert all(version_in(index.parent) == int(index.parent.name[5:]) for index in tmp_path.glob("*/.metadata"))
        assert all((weight == step).all() for weight in weights_of(model).values())
        outcomes.add(step - first)
    assert outcomes == {-1, 0, 1}
    save_steps(tmp_path, [step + 1], resumes=True, keep=1)
    assert steps_in(tmp_path) == [step + 1]


def train_until_preempted(folder, has_own_handler):
    heard = []
    signal.signal(signal.SIGTERM, (lambda *_: heard.append(1)) if has_own_handler else signal.SIG_DFL)
    checkpoints = isoshard.Checkpoints(folder, every=2)
    with pytest.raises(SystemExit) as ended:
        for step in range(1, 9):
            for _ in range(2 if (step, rank()) == (3, 1) else 0):
                signal.raise_signal(signal.SIGTERM)
            checkpoints.save(step, model_of(step), extra=step)
    return ended.value.code, version_in(folder / "step-00000003"), len(heard)


@pytest.mark.parametrize("has_own_handler", [False, True])
def test_a_signal_to_one_rank_saves_that_step_and_ends_all(cluster, tmp_path, has_own_handler):
    results = cluster.run(train_until_preempted, 2, folder=tmp_path, has_own_handler=has_own_handler)
    cluster.stop()
    assert results == [(143, 3, 0), (143, 3, 2 * has_own_handler)] and steps_in(tmp_path) == [2, 3]


def outlive_a_signal(folder, how):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    checkpoints = isoshard.Checkpoints(folder)
    if how == "in a child":
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if how == "once collected":
        del checkpoints
    signal.raise_signal(signal.SIGTERM)
    threading.Event().wait(30)


@pytest.mark.parametrize("how", ["in a child", "once collected", "with no save"])
def test_a_signal_is_never_swallowed(cluster, tmp_path, how):
    environment = {"ISOSHARD_TIMEOUT": "0.2" if how == "with no save" else "60"}
    (result,) = cluster.run(outlive_a_signal, 0, environment=environment, may_die=True, folder=tmp_path, how=how)
    assert result == (-signal.SIGTERM if how == "in a child" else Died)
