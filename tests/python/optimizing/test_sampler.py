"""Micro-batches are dealt by their place in the run, and a filler changes no bit."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, gradients_of, wrap

SAMPLES = list(range(37))


def loader_for(sampler, **options):
    return DataLoader(SAMPLES, batch_sampler=sampler, **options)


def dealt(state=None, until=7, workers=0):
    """For each step, this rank's micro-batches with a random number drawn during each. Then the sampler's state."""
    sampler = isoshard.MicroBatchSampler(SAMPLES, batch_size=2, micro_batches=8, seed=3)
    if state:
        sampler.load_state_dict(state)
    model, steps = wrap(nn.Linear(1, 1)), []
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    for step in sampler.steps(loader_for(sampler, **options), until):
        drawn = [(batch.tolist(), torch.rand(()).item()) for _, batch in step.run(model)]
        steps.append(drawn[: len(step.batches)])
    return steps, sampler.state_dict()


def test_rank_r_gets_every_wth_micro_batch_with_the_same_random_numbers(cluster):
    ((alone, _),) = cluster.run(dealt, 0)
    assert [len(step) for step in alone] == [8, 8, 3, 8, 8, 3, 8]
    epochs = [[n for step in alone[first : first + 3] for batch, _ in step for n in batch] for first in (0, 3)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == SAMPLES
    assert len({number for step in alone for _, number in step}) == sum(map(len, alone))
    for count in (3, 4):
        for rank, (steps, _) in enumerate(cluster.run(dealt, count)):
            assert steps == [step[rank::count] for step in alone]


def test_it_resumes_mid_epoch_though_workers_read_ahead(cluster):
    ((alone, _),) = cluster.run(dealt, 0)
    _, state = cluster.run(dealt, 2, until=4, workers=1)[0]
    assert cluster.run(dealt, 0, state=state)[0][0] == alone[4:]


class Picky(nn.Module):
    """Sample n uses weight n, so a filler that counted would show. No real micro-batch uses the spare."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(5) for _ in range(8))
        self.spare = nn.Parameter(torch.ones(5))

    def forward(self, number, is_filler=False):
        return (
            (self.spare * torch.nan if is_filler else 0) + self.weights[number] * -0.0 + self.weights[0] / (number + 3)
        )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("count", [8, 1])
def test_a_filler_counts_as_absent(strategy, count):
    model, sampler = wrap(Picky(), strategy, None), isoshard.MicroBatchSampler(SAMPLES, 1, count, shuffle=False)
    step = next(sampler.steps(loader_for(sampler)))
    for index, batch in step.run(model):
        model(int(batch), index >= len(step.batches)).sum().backward()
    assert_same_bits(gradients_of(model), reference.gradients(Picky(), lambda m, n: m(n).sum(), list(range(count))))


def test_a_step_leaves_the_outer_random_numbers_alone():
    sampler = isoshard.MicroBatchSampler(SAMPLES, 2, 8)
    step, model = next(sampler.steps(loader_for(sampler))), wrap(nn.Linear(1, 1))
    before = torch.get_rng_state()
    assert len({torch.rand(()).item() for _ in step.run(model)}) == 8
    assert torch.equal(torch.get_rng_state(), before)


def test_misuse_is_refused():
    sampler = isoshard.MicroBatchSampler(SAMPLES, 2, 8)
    with pytest.raises(RuntimeError, match=r"iterate over sampler\.steps\(loader\)"):
        list(loader_for(sampler))
    with pytest.raises(ValueError, match="batch_sampler=sampler"):
        next(sampler.steps(DataLoader(SAMPLES)))
    with pytest.raises(ValueError, match="saved with micro_batches=8 and now has micro_batches=4"):
        isoshard.MicroBatchSampler(SAMPLES, 2, 4).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="37 samples do not make one step of 40"):
        isoshard.MicroBatchSampler(SAMPLES, 5, 8, drop_last=True)
