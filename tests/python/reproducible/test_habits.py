"""Scripts from ordinary habits, held to the contract: one rank is the reference, and more are exact or stop."""

import itertools
import time
from collections import Counter

import pytest
import torch

from checks import as_bytes
from habits import EPOCHS, STEPS_PER_EPOCH, Habits, run_plain, run_switched

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]
STEPS = EPOCHS * STEPS_PER_EPOCH


def must_run(habits, ranks):
    """Whether the manual promises this script the same bits, and no refusal."""
    is_dealt, is_lone = "distributed" in habits.data, habits.count == ranks
    is_apart = "by rank" in habits.seeding
    if habits.extra in ("late buffer", "late gather", "loose", "late penalty") or habits.schedule == "own plateau":
        return False
    if "training mode" in habits.validation or (is_apart and habits.draws in ("step", "gradients")):
        return False
    if habits.validation == "random" and is_apart and habits.schedule == "plateau":
        return False
    if habits.loop == "micro_batches":
        if is_apart and habits.data in ("global shuffle", "shuffled loader", "plain loader"):
            return False
        return not is_dealt and habits.data not in ("one iterator", "random rows ahead")
    if ranks == 3 or habits.precision == "fp16":
        return False
    if habits.validates_late and habits.validation == "with graph" and is_dealt:
        return False
    if habits.data == "distributed":
        return habits.seeding != "by rank after wrapping"
    if habits.extra == "second loss" or habits.draws not in ("none", "dropout", "gradients") or is_apart:
        return False
    # A teacher's dropout comes before the forward that has a graph, as a draw for the input does.
    draws_outside = habits.draws == "gradients" or (habits.draws, habits.models) == ("dropout", "teacher")
    if habits.data in ("distributed early", "distributed ahead") and draws_outside:
        return False
    return is_dealt or habits.data in ("indexed", "own shuffle") or (habits.data == "global shuffle" and not is_lone)


def may_stop_a_step_late(habits, ranks):
    """A draw before a process's first micro-batch is taken for set-up."""
    return habits.loop == "unmarked" and habits.count == ranks and "input" in habits.draws


def hold_to_contract(cluster, habits, folder):
    """Returns how many runs on several ranks were exact, and how many were refused."""
    ((history, refusal, inputs),) = cluster.run(run_switched, 1, habits=habits, is_raw=True)
    assert refusal is None and len(history) == STEPS, refusal
    if not habits.is_random and habits.precision == "fp32":
        torch.testing.assert_close(history, run_plain(habits), rtol=1e-4, atol=1e-5)
    elif ("input" in habits.draws and not habits.draws_from) or (habits.augments and habits.has_loader):
        assert len(set(inputs)) == len(inputs), "a draw repeats"
    reference, outcomes = [*map(as_bytes, history)], Counter()

    def judge(results, ranks, first=0):
        for states, refusal, _ in results:
            assert (refusal is None) == (results[0][1] is None), "only some ranks stopped"
            if not (refusal and len(states) == 1 and may_stop_a_step_late(habits, ranks)):
                assert states == reference[first:][: len(states)], f"{ranks} ranks differ from step {first}: {refusal}"
        draws_after_skipping = first % STEPS_PER_EPOCH and habits.draws == "step" and habits.has_loader
        assert refusal is None or not must_run(habits, ranks) or draws_after_skipping, refusal
        outcomes["refused" if refusal else "exact"] += ranks > 1
        return refusal is None

    counts = [ranks for ranks in (2, 3, 4) if habits.count % ranks == 0 or habits.loop == "micro_batches"]
    for ranks in counts[-2:] if habits.count < 8 else counts[:2]:
        judge(cluster.run(run_switched, ranks, habits=habits), ranks)
    # A script that keeps a shuffle or a batch only in memory cannot resume in the middle of an epoch.
    forgets = habits.data in ("global shuffle", "shuffled loader", "random rows ahead") and habits.resumes_at != 3
    if habits.resumes_at and not forgets and judge(cluster.run(run_switched, 2, habits=habits, saves=folder), 2):
        judge(cluster.run(run_switched, 1, habits=habits, resumes=folder), 1, habits.resumes_at)
    return outcomes


def test_scripts_from_ordinary_habits_are_exact_or_stop(cluster, is_thorough, request, tmp_path):
    end, outcomes = time.monotonic() + 1800, Counter()
    is_soaking = request.config.getoption("soak")
    for seed in itertools.count() if is_soaking else range(300 if is_thorough else 18):
        try:
            outcomes += hold_to_contract(cluster, Habits.drawn(seed), tmp_path / str(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {Habits.drawn(seed)}") from error
        if time.monotonic() > end:
            break
    print(f"{seed + 1} scripts: {dict(outcomes)}")
    assert outcomes["exact"] > outcomes["refused"] / 2 > 0


@pytest.mark.parametrize("is_late", [False, True])
def test_a_validation_with_a_graph_takes_no_micro_batchs_place(cluster, is_late, tmp_path):
    validation = {"validation": "with graph in training mode", "validates_late": is_late}
    habits = Habits(data="distributed in steps", draws="gradients", **validation)
    assert not hold_to_contract(cluster, habits, tmp_path)["refused"]


@pytest.mark.parametrize("habit", [{"draws": "gradients"}, {"extra": "second loss"}], ids=str)
@pytest.mark.sampled(2)
def test_a_resume_that_skips_batches_is_exact(cluster, habit, tmp_path):
    outcomes = hold_to_contract(cluster, Habits(data="distributed", resumes_at=2, **habit), tmp_path / "saved")
    assert not outcomes["refused"]


FOUND = {
    "a draw after skipping": Habits(count=2, data="distributed", draws="step", resumes_at=2),
    "a first draw after a batch": Habits(count=2, data="distributed early", draws="step"),
    "statistics from a late validation": Habits(
        count=2, data="distributed", validation="training mode", validates_late=True, models="batch norm"
    ),
    "a resume that reads ahead": Habits(data="distributed ahead", extra="second loss", resumes_at=2),
    "an epoch's first draw after a batch": Habits(count=2, data="distributed early", draws="step", draws_from=3),
    "a resumed shuffle after a stray forward": Habits(
        loop="micro_batches", data="shuffled loader", validation="with graph in training mode", resumes_at=3
    ),
    "the same rows for two models": Habits(count=2, data="random rows", draws="dropout", models="two"),
    "a validation before a pass that reads ahead": Habits(
        data="distributed ahead", validation="no_grad", validates_late=True
    ),
    "a save after a stray forward": Habits(
        data="global shuffle", validation="with graph in training mode", resumes_at=3
    ),
    "a first draw by rank": Habits(count=2, data="distributed", draws="step", seeding="by rank"),
    "a shuffle after a stray forward": Habits(
        loop="micro_batches", data="global shuffle", validation="with graph in training mode"
    ),
    "a random validation after a batch": Habits(
        data="distributed in steps", validation="random", schedule="plateau", validates_late=True
    ),
}


@pytest.mark.parametrize("name", FOUND)
@pytest.mark.sampled(2)
def test_so_are_scripts_whose_draws_fall_in_odd_places(cluster, name, tmp_path):
    assert hold_to_contract(cluster, FOUND[name], tmp_path / "saved").total()
