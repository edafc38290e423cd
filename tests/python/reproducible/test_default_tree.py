"""The switch's default tree, and steps that are dealt by its branches, against plain PyTorch."""

import functools
import json

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import isoshard
import reference
from checks import assert_same_bits, device, gradients_of, rank, ranks, switch_on
from hosts import name_hosts
from isoshard._tools.cli.plan import plan_for
from models import LanguageModel, next_token_loss, token_batches
from places import DATA
from reference import DEFAULT_FAN_IN

pytestmark = pytest.mark.reproducible
small_model = functools.partial(LanguageModel, layers=1, width=8)


def switch_on_hosts(ranks_per_host=2):
    name_hosts(ranks_per_host)
    switch_on()


def wrapped(model, strategy):
    if strategy == "replicate":
        return isoshard.replicate(model)
    shape = (2, ranks() // 2) if strategy == "hsdp" else (ranks(),)
    return isoshard.fully_shard(model, mesh=init_device_mesh(device(), shape, mesh_dim_names=("a", "b")[: len(shape)]))


def expected_for(batches, fan_in=DEFAULT_FAN_IN, loss_of=next_token_loss, seed=0):
    """A batch that is None has no term."""

    def loss_or_none(model, tokens):
        return torch.zeros((), requires_grad=True) if tokens is None else loss_of(model, tokens)

    return reference.gradients_on_tree(small_model(seed=seed), loss_or_none, batches, fan_in)


@pytest.mark.ranks(4, transports=["auto", "c10d"])
@pytest.mark.parametrize(
    ("strategy", "count", "second_ranks"),
    [
        ("replicate", 16, [4, 5, 6, 7]),
        ("replicate", 32, [1, 3, 5, 7, 9, 11, 13, 15]),
        ("replicate", 18, [1, 5, 9, 13, 17]),
        ("hsdp", 8, [1, 3]),
        ("hsdp", 24, [1, 3, 9, 11, 17, 19]),
        ("full", 16, [1, 5, 9, 13]),
    ],
)
@pytest.mark.sampled(2)
def test_branches_go_where_they_cost_no_more_than_the_gradients_and_change_no_bit(strategy, count, second_ranks):
    switch_on_hosts()
    batches, model = token_batches(count), wrapped(small_model(), strategy)
    expected = expected_for(batches)
    for _ in range(4):  # The first is dealt in turn, and the last is replayed.
        model.zero_grad()
        own = [(k, next_token_loss(model, batches[k]).backward())[0] for k in isoshard.micro_batches(model, count)]
        assert_same_bits(gradients_of(model), expected)
    assert rank() != 1 or own == second_ranks


def loss_on_last_row(model, tokens):
    return next_token_loss(model, tokens[1:])


@pytest.mark.ranks(4, transports=["auto", "c10d"])
@pytest.mark.parametrize(("strategy", "count"), [("replicate", 16), ("hsdp", 8)])
@pytest.mark.parametrize("habit", ["two backwards", "two at first", "none at last", "a probe first", "two models"])
@pytest.mark.sampled(2)
def test_a_branch_takes_whatever_backwards_its_micro_batches_have(strategy, count, habit):
    """Each habit begins at a late step, when nothing has given it away."""
    switch_on_hosts()
    batches, (model, other) = token_batches(count), (wrapped(small_model(seed=seed), strategy) for seed in (0, 1))
    is_early = [k % 4 < 2 for k in range(count)]  # Whether it is in the first half of its turns.
    early = [tokens if is_early[k] else None for k, tokens in enumerate(batches)]
    expected = expected_for(early if habit in ("none at last", "two models") else batches)
    if habit in ("two backwards", "two at first"):
        second = expected_for(batches if habit == "two backwards" else early, loss_of=loss_on_last_row)
        expected = {name: expected[name] + second[name] for name in expected}
    embedded = []
    model.embed.register_forward_hook(lambda *call: embedded.append(call[2]))
    for step in range(5):
        model.zero_grad(), other.zero_grad()
        for k in isoshard.micro_batches(model, count):
            now = habit if step > 1 else None
            if now == "a probe first":
                next_token_loss(model, batches[k]).backward(inputs=[embedded[-1]])
            if now == "two models" and not is_early[k]:
                next_token_loss(other, batches[k]).backward()
            elif now != "none at last" or is_early[k]:
                next_token_loss(model, batches[k]).backward()
            if now == "two backwards" or (now == "two at first" and is_early[k]):
                loss_on_last_row(model, batches[k]).backward()
        if step > 1:
            assert_same_bits(gradients_of(model), expected)
    if habit == "two models":
        late = [None if is_early[k] else tokens for k, tokens in enumerate(batches)]
        assert_same_bits(gradients_of(other), expected_for(late, seed=1))


@pytest.mark.ranks(2, transports=["auto"])
def test_clearing_a_dealt_branch_stops():
    switch_on_hosts(1)
    batches, model = token_batches(8), isoshard.replicate(small_model())
    with pytest.raises(RuntimeError, match="clears or clips the gradients"):
        for step in range(2):
            for k in isoshard.micro_batches(model, 8):
                model.zero_grad() if step else None
                next_token_loss(model, batches[k]).backward()


@pytest.mark.ranks(1, 2, 3, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
@pytest.mark.parametrize("keeps_zeros", [False, True])
@pytest.mark.sampled(2)
def test_in_a_loop_that_marks_nothing_grad_is_right_after_every_backward(strategy, keeps_zeros):
    switch_on()
    batches, model = token_batches(24), wrapped(small_model(), strategy)
    isoshard.set_gradient_reduce_sum(model)
    expected = {end: expected_for(batches[:end]) for end in (6, 12, 18, 24)}
    for _ in range(2):
        for first in range(0, 24, ranks()):
            next_token_loss(model, batches[first + rank()]).backward()
            if first + ranks() in expected:
                assert_same_bits(gradients_of(model), expected[first + ranks()])
        model.zero_grad(set_to_none=not keeps_zeros)


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize(
    ("saved", "given", "declared", "fan_in"),
    [
        ("isoshard_run", None, None, ()),
        ("isoshard_run", (2,), None, (2,)),
        ("isoshard_run", None, (3,), (3,)),
        ("isoshard_run, version 2", None, None, (5,)),
        ("isoshard_run, version 2", (), None, ()),
        (None, None, (), ()),
        (None, None, None, DEFAULT_FAN_IN),
    ],
)
def test_a_resume_goes_on_with_its_runs_tree_unless_another_is_declared(saved, given, declared, fan_in):
    switch_on(fan_in=given)
    batches, model = token_batches(), isoshard.fully_shard(small_model())
    if declared is not None:
        isoshard.set_reduction_tree(model, declared)
    optimizer = torch.optim.SGD(model.parameters())
    state = optimizer.state_dict()
    state["param_groups"][0].pop("isoshard_run")
    if saved is not None:
        state["param_groups"][0]["isoshard_run"] = json.loads((DATA / "reproducible-v1.json").read_text())[saved]
    optimizer.load_state_dict(state)
    for k in isoshard.micro_batches(model, 12):
        next_token_loss(model, batches[k]).backward()
    assert_same_bits(gradients_of(model), expected_for(batches, fan_in))
    if declared is None:
        assert json.loads(optimizer.state_dict()["param_groups"][0]["isoshard_run"])["fan_in"] == list(fan_in)


@pytest.mark.parametrize("hosts", [2, 4, 16, 128])
def test_replicas_cross_between_hosts_about_once_a_step(hosts):
    model = nn.Linear(1024, 1024, bias=False, device="meta")
    for per_host in (1, 2, 4, 8):
        for turns in (1, 2, 4, 8, 16, 32, 64):
            job = {"ranks_per_host": per_host, "micro_batches": hosts * per_host * turns, "is_reproducible": True}
            plan = plan_for(model, hosts * per_host, None, torch.float32, torch.float32, **job)
            for row in plan.strategies:
                if row.strategy in ("replicate", "hsdp"):
                    assert row.between_hosts / 1024**2 <= 2.2 * 8 * (hosts - 1) / hosts, (job, row.strategy)
