"""Trainers with drawn options, held to the contract: change only the number of ranks, and the run is one rank's."""

import itertools
import random
import time

import numpy as np
import pytest

from cluster import Cluster
from trainer_habits import RANDOM, REFUSED, SAVED_STEP, SCRIPTS, run

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]

# The trainers themselves cannot combine these.
CLASHES = [
    *({"stream", other} for other in ("by length", "rebalanced", "in order", "short epochs", "metrics", "overfitting")),
    *({"rebalanced", other} for other in ("accelerate's options", "own loader")),
]
# They themselves resume these in another way than they would have gone on.
NO_RESUME = {"short epochs", "best model", "early stopping", "late evaluation"}


@pytest.fixture(scope="module")
def plain():
    yield (cluster := Cluster())
    cluster.stop()


def as_bytes(result):
    return {name: weight.tobytes() for name, weight in result[0].items()}, result[1]


def hold_to_contract(cluster, plain, name, habits, count, rank_counts, folder):
    def switched(ranks, resume=None):
        # A loop on Accelerate is the script's own, which divides the step among the ranks itself.
        accumulation = count // ranks if name == "Accelerate" else 1
        switch = {} if resume or name == "Accelerate" else {"micro_batches": count}
        place = {"folder": folder / f"{ranks}-{bool(resume)}", "resume": resume}
        return cluster.run(run, ranks, name=name, habits=habits, accumulation=accumulation, switch=switch, **place)

    (reference,) = switched(1)
    assert not isinstance(reference, str), reference
    if not RANDOM & set(habits):
        ((weights, seen),) = plain.run(run, 0, name=name, habits=habits, accumulation=count, folder=folder / "plain")
        for key, weight in weights.items():
            np.testing.assert_allclose(reference[0][key], weight, rtol=1e-3, atol=1e-4, err_msg=key)
        assert [each[0] for each in seen] == [each[0] for each in reference[1]]
    for ranks in rank_counts:
        for result in switched(ranks):
            assert not isinstance(result, str), result
            assert result[1] == reference[1]
            assert as_bytes(result) == as_bytes(reference), f"the weights on {ranks} ranks differ"
    if name != "Trainer" or not NO_RESUME & set(habits):
        for result in switched(rank_counts[0], folder / f"{rank_counts[-1]}-False"):
            assert not isinstance(result, str), result
            assert as_bytes(result)[0] == as_bytes(reference)[0], "the resumed weights differ"
            later = [[each for each in seen if each[0] > SAVED_STEP] for _, seen in (result, reference)]
            assert later[0] == later[1]


def drawn(name, seed):
    generator = random.Random(f"{name} {seed}")
    habits = []
    for habit in generator.sample([habit for habit in SCRIPTS[name][1] if habit not in REFUSED], 5):
        habits += [habit] * (not any(clash <= {habit, *habits} for clash in CLASHES))
    if name == "Accelerate":
        return habits, *generator.choice([(4, [2, 4]), (6, [2, 3]), (3, [1, 3])])
    return habits, generator.choice([3, 4, 5]), generator.sample([2, 3, 4], 2)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_trainer_with_drawn_options_makes_one_ranks_run(cluster, plain, name, is_thorough, request, tmp_path):
    end = time.monotonic() + 600
    for seed in itertools.count() if request.config.getoption("soak") else range(40 if is_thorough else 4):
        try:
            hold_to_contract(cluster, plain, name, *drawn(name, seed), tmp_path / str(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {drawn(name, seed)}") from error
        if time.monotonic() > end:
            break


@pytest.mark.parametrize(
    ("name", "habit"), [(name, habit) for name, (_, table) in SCRIPTS.items() for habit in table if habit in REFUSED]
)
def test_an_option_that_follows_the_ranks_stops_them_all(cluster, name, habit, tmp_path):
    for refusal in cluster.run(run, 3, name=name, habits=[habit], accumulation=2, folder=tmp_path, switch={}):
        assert REFUSED[habit] in refusal
