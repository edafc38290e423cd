"""The sampler seeds datasets and collators by micro-batch, and deals streams."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import isoshard
from checks import rank
from places import DATA


class Augmented:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return index, random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return ((index, random.random()) for index in range(21))


class ResumableStream(IterableDataset):
    def __init__(self):
        self.next = self.read = 0

    def __iter__(self):
        while self.next < 21:
            self.next, self.read = self.next + 1, self.read + 1
            yield self.next - 1, random.random()
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def collate(samples):
    return samples, torch.rand(()).item(), np.random.rand()


def dealt(kind, until=7, state=None, workers=0, dataset=None):
    dataset = kind() if dataset is None else dataset
    sampler = isoshard.MicroBatchSampler(dataset, batch_size=2, micro_batches=4, seed=3)
    if state:
        sampler.load_state_dict(state)
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    options |= {"batch_sampler": sampler} if kind is Augmented else {}
    steps = [step.batches for step in sampler.steps(DataLoader(dataset, collate_fn=collate, **options), until)]
    return steps, sampler.state_dict()


@pytest.mark.parametrize("kind", [Augmented, Stream, ResumableStream])
def test_a_micro_batch_is_the_same_on_any_ranks_with_any_workers_and_after_a_resume(cluster, kind):
    ((alone, _),) = cluster.run(dealt, 0, kind=kind)
    batches = [batch for step in alone for batch in step]
    assert [len(step) for step in alone] == [4, 4, 3, 4, 4, 3, 4]
    assert sorted(index for samples, *_ in batches[:11] for index, _ in samples) == list(range(21))
    drawn = [number for samples, *numbers in batches for number in (*numbers, *(noise for _, noise in samples))]
    assert len(set(drawn)) == len(drawn)
    for place, (steps, _) in enumerate(cluster.run(dealt, 3, kind=kind)):
        assert steps == [step[place::3] for step in alone]
    for stop in (3, 4):  # At an epoch's end, and within one.
        steps, state = cluster.run(dealt, 2, kind=kind, until=stop, workers=2 * (stop - 3))[1]
        assert steps == [step[1::2] for step in alone[:stop]]
        assert cluster.run(dealt, 0, kind=kind, state=state)[0][0] == alone[stop:]


def test_a_spawned_worker_is_seeded_too():
    sampler = isoshard.MicroBatchSampler(range(4), 2, 2)
    batches = []
    for options in ({}, {"num_workers": 1, "multiprocessing_context": "forkserver"}):
        sampler.next_step = 0
        (step,) = sampler.steps(DataLoader(range(4), batch_sampler=sampler, collate_fn=collate, **options))
        batches.append(step.batches)
    assert batches[0] == batches[1]


def test_fetching_leaves_the_scripts_generators_alone():
    before = random.getstate()
    dealt(Stream)
    assert random.getstate() == before


def test_a_saved_stream_goes_on_without_reading_its_start_again():
    saved, stream = json.loads((DATA / "reproducible-v1.json").read_text())["stream"], ResumableStream()
    steps, _ = dealt(ResumableStream, until=2, state=saved, dataset=stream)
    assert steps == dealt(ResumableStream, until=2)[0][1:] and stream.read == 8


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_a_stream_that_is_already_divided_among_the_ranks_is_refused():
    stream = ResumableStream()
    stream.next = rank()
    with pytest.raises(RuntimeError, match="it deals each rank its own part"):
        dealt(ResumableStream, dataset=stream)


def test_misuse_of_a_stream_is_refused():
    stream = Stream()
    with pytest.raises(ValueError, match="cannot shuffle a stream"):
        isoshard.MicroBatchSampler(stream, 2, 2, shuffle=True)
    with pytest.raises(ValueError, match="batches the stream in its own way"):
        next(isoshard.MicroBatchSampler(stream, 2, 2).steps(DataLoader(stream, batch_size=3)))
    with pytest.raises(ValueError, match="too few samples for a step"):
        next(isoshard.MicroBatchSampler(stream, 8, 8, drop_last=True).steps(DataLoader(stream), until=1))


def test_training_may_run_on_a_thread_of_its_own():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(dealt, Augmented).result() == dealt(Augmented)
