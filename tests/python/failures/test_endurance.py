"""A long run holds no more memory, descriptors or threads at its end than near its start."""

import os
import resource
from pathlib import Path

import pytest

import isoshard
from checks import rank, wrap
from cluster import TRANSPORTS
from models import LanguageModel, next_token_loss, token_batches


def held():
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resident, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def train_for(steps, folder):
    model, batch, marks = wrap(LanguageModel(layers=2, width=8)), token_batches(2)[rank()], []
    optimizer = isoshard.AdamW(model.parameters())
    for step in range(1, steps + 1):
        next_token_loss(model, batch).backward()
        optimizer.step(max_norm=1.0)
        optimizer.zero_grad()
        if step % (steps // 10) == 0:
            isoshard.save(folder, model, optimizer)
            marks.append((*held(), isoshard.stats(model).peak_buffer_bytes))
    return marks[1], marks[-1]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_memory_and_descriptors_stay_flat(cluster, transport, tmp_path, request):
    steps = 10_000 if request.config.getoption("soak") else 200
    for early, late in cluster.run(train_for, 2, transport, timeout=3600, steps=steps, folder=tmp_path):
        print(f"{transport}: bytes, descriptors, threads and buffer bytes went from {early} to {late}")
        assert late[0] - early[0] < 4 << 20
        assert late[1] <= early[1] and late[2] <= early[2] and late[3] <= 2 * early[3]
