"""How many micro-batches a step has, at a first launch and after a resume, and what a script's own loop allows."""

import json

import pytest
import torch
from torch import nn

import isoshard
from checks import rank, switch_on
from places import DATA
from trainer_habits import SAVED_STEP, run

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]


@pytest.fixture
def train(cluster, tmp_path):
    def on(ranks, name, accumulation, habits=(), folder="scratch", resume=None, **switch):
        """Rank 0's weights, or why it was refused."""
        places = {"folder": tmp_path / folder, "resume": resume and tmp_path / resume}
        result = cluster.run(run, ranks, name=name, habits=habits, accumulation=accumulation, switch=switch, **places)[
            0
        ]
        return result if isinstance(result, str) else [weight.tobytes() for weight in result[0].values()]

    return on


def saved_size(name, folder):
    if name == "Lightning":
        return torch.load(folder / f"step={SAVED_STEP}.ckpt")["isoshard_data"]
    state = json.loads((folder / f"checkpoint-{SAVED_STEP}/trainer_state.json").read_text())
    return state["stateful_callbacks"]["isoshard_step"]


@pytest.mark.parametrize(("name", "key"), [("Trainer", "isoshard_step"), ("Lightning", "isoshard_data, version 2")])
def test_a_resume_keeps_the_step_unless_the_user_asks_for_another(train, name, key, tmp_path):
    first = train(2, name, 1, folder="first", micro_batches=4)
    assert saved_size(name, tmp_path / "first") == json.loads((DATA / "reproducible-v1.json").read_text())[key]
    assert train(1, name, 4, resume="first") == first
    assert "Pass --micro-batches 4" in train(3, name, 2, resume="first")
    assert train(2, name, 3, resume="first") == train(3, name, 1, resume="first", micro_batches=6) != first


@pytest.mark.parametrize("when", ["after the epoch", "after the validation"])
def test_a_resume_of_lightning_takes_the_plateau_step_that_its_checkpoint_missed(train, when):
    habits = ["plateau", "early stopping", when]
    first = train(2, "Lightning", 1, habits, "first", micro_batches=14)
    assert train(3, "Lightning", 1, habits, resume="first") == first


def test_it_stops_where_the_plateaus_value_is_lost(train):
    train(1, "Lightning", 4, ["training plateau"], "first")
    assert "--allow monitor" in train(1, "Lightning", 4, ["training plateau"], resume="first")


def test_accelerates_accumulation_is_overridden_only_if_that_is_allowed(train):
    habits = ["shuffled", "dropout", "plateau"]
    assert "--allow accumulation" in train(3, "Accelerate", 1, habits, micro_batches=4)
    overridden = train(3, "Accelerate", 1, habits, micro_batches=4, allow=["accumulation"])
    assert overridden == train(1, "Accelerate", 4, habits)


def test_a_resume_that_skips_to_another_place_stops(train):
    options = {"micro_batches": 4, "allow": ["accumulation"]}
    train(2, "Accelerate", 1, folder="first", **options)
    assert "after 4 of the epoch's batches, over all ranks, and the checkpoint was saved after 8" in train(
        2, "Accelerate", 1, resume="first", **options
    )


def test_a_prepared_schedule_resumes_on_other_ranks_only_if_its_steps_are_multiplied(train):
    habits, allow = ["a prepared schedule", "multiplied steps"], ["schedule"]
    first = train(3, "Accelerate", 2, habits, "first", allow=allow)
    assert train(1, "Accelerate", 6, habits) == first == train(2, "Accelerate", 3, habits, resume="first", allow=allow)
    train(2, "Accelerate", 3, habits[:1], "second", allow=allow)
    assert "Resume on 2 ranks" in train(1, "Accelerate", 6, habits[:1], resume="second")


def test_manual_optimization_is_exact_on_powers_of_two_that_divide_the_epoch(train):
    habits = ["manual", "dropout", "shuffled"]
    assert train(2, "Lightning", 1, habits) == train(1, "Lightning", 2, habits)
    assert "--allow uneven-epoch" in train(4, "Lightning", 1, habits)


def resume_experts(folder):
    import transformers

    switch_on()
    sizes = {"hidden_size": 8, "moe_intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=9, num_hidden_layers=1, num_experts=2, num_experts_per_tok=1, **sizes
    )
    options = transformers.TrainingArguments(folder, use_cpu=True, max_steps=1, disable_tqdm=True)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (8, 4))]
    (trainer := transformers.Trainer(transformers.Qwen3MoeForCausalLM(config), options, train_dataset=rows)).train()
    with pytest.raises(RuntimeError, match="experts.* trained weights would not be loaded.*fsdp=True"):
        trainer.train(resume_from_checkpoint=True)


def test_a_resume_that_would_leave_trained_weights_out_is_an_error(cluster, tmp_path):
    cluster.run(resume_experts, 0, folder=tmp_path)


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_loop_of_the_scripts_own_must_have_the_micro_batches_that_were_given(count):
    switch_on(micro_batches=4)
    model = isoshard.replicate(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    for k in range(count):
        model(torch.full((2,), 2.0 * k + rank())).sum().backward()
    if count == 2:
        optimizer.step()
    else:
        with pytest.raises(RuntimeError, match=f"has {2 * count} micro-batches .* --micro-batches is 4"):
            optimizer.step()
    with pytest.raises(ValueError, match="whole number from 1"):
        switch_on(micro_batches=0)
