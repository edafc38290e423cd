"""Trainers with drawn options fail at a drawn step, lose a host, and must end as if nothing had happened."""

import itertools
import random
import shutil
import time

import pytest

from attempts import attempt, files_in
from trainer_habits import drawn, run

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]

# The ranks' hosts in each attempt.
JOBS = [("aab", "b", "bc"), ("ab", "aa", "ca"), ("abb", "bbc", "c"), ("a", "ab", "bb")]


def recovers_exactly(cluster, name, habits, count, folder, chance):
    def start(hosts, output, root, fails_after=None):
        options = {"name": name, "habits": habits, "accumulation": 1, "folder": folder / output}
        options["switch"] = {"micro_batches": count}
        arguments = {"script": run, "options": options, "root": root, "hosts": hosts, "fails_after": fails_after}
        return cluster.run(attempt, len(hosts), **arguments)[0]

    (weights, seen), steps, _ = start("a", "undisturbed", folder / "unused")
    root, done = folder / "snapshots", 0
    *failing, last = chance.choice(JOBS)
    for hosts, next_hosts in itertools.pairwise([*failing, last]):
        if steps - done < 2:
            last = hosts
            break
        updates = chance.randint(2, steps - done)
        assert (result := start(hosts, "out", root, updates).result) is None, result
        done += updates - 1
        for lost in set(hosts) - set(next_hosts):
            shutil.rmtree(root / lost)
    result, updates, said = start(last, "out", root)
    assert not isinstance(result, str), result
    assert (updates, f"recovered at step {done} " in said) == (steps - done, done > 0), said
    assert [key for key in weights if weights[key].tobytes() != result[0][key].tobytes()] == []
    # Trainer's totals come last, as step 0.
    ours, theirs = ([each for each in run if not 0 < each[0] <= done] for run in (result[1], seen))
    assert ours[-1:] == theirs[-1:] and [each for each in ours if each[0]] == [each for each in theirs if each[0]]
    assert files_in(root) == []


@pytest.mark.parametrize("name", ["Trainer", "Lightning"])
def test_a_trainer_with_drawn_options_recovers_on_other_hosts(cluster, name, is_thorough, request, tmp_path):
    end = time.monotonic() + 300
    for seed in itertools.count() if request.config.getoption("soak") else range(40 if is_thorough else 2):
        habits, count, _ = drawn(name, seed)
        try:
            recovers_exactly(cluster, name, habits, count, tmp_path / str(seed), random.Random(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {habits}") from error
        if time.monotonic() > end:
            break


@pytest.mark.parametrize(
    ("name", "habits"),
    [
        ("Trainer", ["remembering", "fsdp", "early stopping", "short epochs"]),
        ("Lightning", ["remembering", "training plateau", "validating often"]),
        pytest.param("Lightning", ["weight averaging"], marks=pytest.mark.slow),
    ],
)
def test_what_callbacks_remember_is_recovered(cluster, name, habits, is_thorough, tmp_path):
    for seed in range(8 if is_thorough else 1):
        recovers_exactly(cluster, name, habits, 3, tmp_path / str(seed), random.Random(seed))


@pytest.mark.parametrize("name", ["Trainer", "Lightning"])
def test_if_too_much_is_lost_a_trainer_takes_the_checkpoint_that_it_saved_last(cluster, name, tmp_path):
    def start(hosts, output, fails_after=None):
        options = {"name": name, "habits": ["dropout"], "accumulation": 1, "folder": tmp_path / output}
        arguments = {"options": options | {"switch": {"micro_batches": 3}}, "root": tmp_path / "hosts", "hosts": hosts}
        return cluster.run(attempt, len(hosts), script=run, fails_after=fails_after, **arguments)[0]

    (weights, _), steps, _ = start("a", "undisturbed")
    start("abc", "out", fails_after=4)
    result, updates, said = start("b", "out")
    assert updates == steps - 3 and "at step 3 on 1 rank, from the script's checkpoint" in said
    assert all(weights[key].tobytes() == result[0][key].tobytes() for key in weights)


@pytest.mark.parametrize("name", ["Trainer", "Lightning"])
def test_a_job_that_starts_again_on_fewer_ranks_keeps_the_size_of_its_steps(cluster, name, tmp_path):
    def start(hosts, output, **fault):
        options = {"name": name, "habits": ["max steps"], "accumulation": 2, "folder": tmp_path / output, "switch": {}}
        arguments = {"options": options, "root": tmp_path / "hosts", "hosts": hosts, "every": 4}
        return cluster.run(attempt, len(hosts), script=run, **arguments, **fault)[0]

    weights, _ = start("ab", "undisturbed").result
    start("ab", "out", fails_after=1)
    result, _, said = start("b", "out")
    assert "from the start" in said and all(weights[key].tobytes() == result[0][key].tobytes() for key in weights)
