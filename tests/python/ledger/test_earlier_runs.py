"""A run adds to a ledger only if it goes on from it."""

import base64
import contextlib
import json

import pytest
import torch
from torch import nn

import isoshard
from checks import rank, switch_on, wrap
from isoshard._tools.ledger import recording
from isoshard._tools.ledger.file import Reader
from ledgers import STEPS, Flip, batch_of, build, diverge, loss_of, train
from places import DATA


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("change", [{"seed": 1}, {"lr": 0.02}, {"flip": Flip("inputs", 1)}, {"flip": Flip("term", 3)}])
def test_another_run_is_refused_on_every_rank_and_changes_nothing(tmp_path, change):
    train(path := tmp_path / "ledger")
    before = path.read_bytes()
    with pytest.raises(RuntimeError, match="ledger is the ledger of another run.*new file"):
        train(path, **change, steps=range(STEPS + 1))
    assert rank() or path.read_bytes() == before


def test_a_run_that_repeats_the_steps_hides_none_and_then_adds_its_own(tmp_path):
    train(tmp_path / "whole", steps=range(6))
    train(path := tmp_path / "ledger", checkpoint=tmp_path / "checkpoint")
    before = path.read_bytes()
    train(path, steps=range(2))
    train(path, steps=range(2, 3), checkpoint=tmp_path / "checkpoint")
    assert path.read_bytes() == before
    train(path, steps=range(6))
    assert (found := diverge(tmp_path / "whole", path)).ok and found.steps_compared == 6


def test_a_checkpoint_of_another_run_is_no_resume(tmp_path):
    train(tmp_path / "other", seed=1, checkpoint=tmp_path / "checkpoint")
    train(tmp_path / "ledger")
    with pytest.raises(RuntimeError, match="does not go on from any of its steps"):
        train(tmp_path / "ledger", steps=range(2, 3), checkpoint=tmp_path / "checkpoint")


def test_a_resume_from_a_checkpoint_that_is_ahead_of_the_ledger_keeps_its_steps_numbers(tmp_path):
    """As after a kill on a GPU, where a step is written one step later."""
    train(tmp_path / "whole", checkpoint=tmp_path / "checkpoint")
    train(path := tmp_path / "ledger", steps=range(1))
    train(path, steps=range(2, STEPS), checkpoint=tmp_path / "checkpoint")
    assert Reader(path).steps == [0, 2, 3] and diverge(tmp_path / "whole", path).ok


def test_a_script_that_catches_the_refusal_still_writes_nothing(tmp_path):
    train(path := tmp_path / "ledger", steps=range(1))
    before, model = path.read_bytes(), wrap(build(seed=1))
    optimizer, refusals = isoshard.AdamW(model.parameters()), 0
    with isoshard.Ledger(path, model):
        for step in range(3):
            loss_of(model, batch_of(step, 0)).backward()
            try:
                optimizer.step()
            except RuntimeError:
                refusals += 1
    assert refusals == 2 and path.read_bytes() == before


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
def test_under_the_switch_a_later_model_cannot_pass_for_a_resume(tmp_path):
    def run(model):
        optimizer = torch.optim.SGD(wrap(model, mean=True).parameters())
        with isoshard.Ledger(tmp_path / "ledger", model):
            loss_of(model, batch_of(0, rank())).backward()
            optimizer.step()
            optimizer.zero_grad()

    switch_on()
    run(build())
    with pytest.raises(RuntimeError, match="another run"):
        run(nn.Linear(8, 2))


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
def test_under_the_switch_a_second_run_in_one_process_does_not_hide_the_first(tmp_path):
    def run(seed, steps):
        switch_on()
        optimizer = torch.optim.SGD((model := wrap(build(seed), mean=True)).parameters())
        for step in range(steps):
            loss_of(model, batch_of(step, rank())).backward()
            optimizer.step()
            optimizer.zero_grad()

    recorder = recording._Recorder(tmp_path / "ledger", None, False, None)  # As ISOSHARD_LEDGER makes it.
    run(0, 3)
    with pytest.raises(RuntimeError, match="another run"):
        run(1, 2)
    recorder.close(is_in_step=False)
    assert Reader(tmp_path / "ledger").steps == [0, 1, 2]


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
def test_under_the_switch_a_run_with_another_seed_is_no_resume_though_it_is_ahead(tmp_path):
    def run(seed, unrecorded):
        switch_on(seed)
        optimizer = isoshard.AdamW((model := wrap(build(seed), mean=True)).parameters())
        for step in range(unrecorded + 1):
            with isoshard.Ledger(tmp_path / "ledger", model) if step == unrecorded else contextlib.nullcontext():
                loss_of(model, batch_of(step, rank())).backward()
                optimizer.step()
                optimizer.zero_grad()

    run(0, 0)
    run(0, 2)
    with pytest.raises(RuntimeError, match="another run. It has seed 0, and this one has seed 7"):
        run(7, 4)
    assert rank() or Reader(tmp_path / "ledger").steps == [0, 2]


def test_a_resumed_ledger_of_the_last_release_opens_whole():
    """Two ranks took steps 0 to 3 and were killed within a line. One rank resumed at step 2, with another rate."""
    old = Reader(file := DATA / "ledger-v1-resumed.jsonl")
    lines = [json.loads(line) for line in file.read_text().splitlines() if line.endswith("]}")]
    latest = {line["step"]: line for line in lines if "step" in line}
    assert old.steps == list(latest) == [0, 1, 2, 3, 4]
    assert [old[step].header.set_up["ranks"] for step in old.steps] == list("22111")
    for step, line in latest.items():
        line.setdefault("weights", latest[max(step - 1, 0)]["update"])
        assert all(array.tobytes() == base64.b64decode(line[name]) for name, array in old[step].arrays.items())
        assert len(old[step].arrays) == 6 and old[step].rates == line["lr"]


def test_notes_that_begin_with_an_empty_line_are_left_alone(tmp_path):
    (tmp_path / "notes").write_text("\nmine")
    with pytest.raises(RuntimeError, match="is not a ledger"):
        train(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "\nmine"
