"""`audit`, and the errors at the first step of a reproducible run."""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import isoshard
from checks import assert_same_bits, rank, switch_on, weights_of, wrap
from models import Perceptron, feature_batches, square_loss


def with_layer(layer):
    model = Perceptron(1)
    model.blocks.append(layer)
    return model


def without_sync():
    model = wrap(Perceptron(1), mean=True)
    model.set_requires_gradient_sync(False)
    return model


def ignoring_a_bias():
    model = Perceptron(1)
    return isoshard.fully_shard(model, ignored_params={model.blocks[0][0].bias})


class RowNorms(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad / parameter.grad.norm())


# What is found, a word of the fix, and what it is found in.
CASES = {
    "mean over ranks": ("reproducible()", lambda: wrap(Perceptron(1), mean=True)),
    "synchronisation off": ("reproducible()", without_sync),
    "kept in 16 bits": ("reproducible()", lambda: wrap(Perceptron(1).bfloat16())),
    "reduce_dtype": ("unset", lambda: wrap(Perceptron(1), reduce_dtype=torch.bfloat16)),
    "'blocks.1' keeps running statistics": ("LayerNorm", lambda: wrap(with_layer(nn.BatchNorm1d(6)))),
    "'blocks.1' has max_norm": ("unset", lambda: wrap(with_layer(nn.Embedding(4, 6, max_norm=1.0)))),
    "'blocks.0.0.bias' is trained and is in no unit": ("ignored_params", ignoring_a_bias),
    "not wrapped": ("fully_shard", Perceptron),
    "stock FSDP2": ("isoshard.fully_shard", lambda: fsdp.fully_shard(Perceptron(1))),
    "DDP": ("isoshard.replicate", lambda: nn.parallel.DistributedDataParallel(Perceptron(1))),
}


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_audit_names_each_cause_with_its_fix():
    for cause, (fix, build) in CASES.items():
        findings = isoshard.audit(build())
        assert any(cause in each.cause and fix in each.fix and each.is_error for each in findings), (cause, findings)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_audit_tries_the_optimizer_out_and_changes_nothing():
    model = wrap(Perceptron(1))
    weight, before, state = model.blocks[0][0].weight, weights_of(model), torch.get_rng_state()
    for optimizer in (isoshard.AdamW, isoshard.Muon, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        assert isoshard.audit(model, optimizer([weight])) == [], optimizer
    for optimizer, fix in ((torch.optim.Muon, "isoshard.Muon"), (torch.optim.Adafactor, "AdamW"), (RowNorms, "AdamW")):
        (finding,) = isoshard.audit(model, made := optimizer([weight]))
        assert str(finding).startswith(f"error: {optimizer.__name__} gives other bits") and fix in finding.fix
        assert not made.state
    assert_same_bits(weights_of(model), before)
    assert weight.grad is None and torch.equal(torch.get_rng_state(), state)


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
def test_under_the_switch_the_mean_is_a_note_and_a_sum_is_clean():
    switch_on()
    model = wrap(with_layer(nn.Dropout()).bfloat16(), mean=True)
    model.set_requires_gradient_sync(False)
    (note,) = isoshard.audit(model, isoshard.AdamW(model.parameters()))
    assert note.severity == "note" and "power of two" in note.cause
    isoshard.set_gradient_reduce_sum(model)
    assert isoshard.audit(model) == []


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(6))

    def forward(self, x):
        self.seen += x.detach().sum(0)
        return x


def loader_of(count, batch_size):
    rows = list(torch.cat(feature_batches(count))[:count])
    return DataLoader(rows, batch_size, sampler=DistributedSampler(rows, shuffle=False))


class Rows(IterableDataset):
    def __iter__(self):
        return iter(feature_batches(2)[rank()])


def penalty_on(model):
    return model.blocks[0][0].weight.square().sum().full_tensor()


def autocast_loss(model, batch):
    with torch.autocast(batch.device.type, torch.float16):
        return square_loss(model, batch)


ERRORS = {
    "the buffer 'blocks.1.seen' changes": {"build": lambda: wrap(with_layer(Counting()))},
    "in no unit": {"build": ignoring_a_bias},
    "a penalty on a sharded parameter": {"loss": lambda m, x: penalty_on(m) + square_loss(m, x)},
    "in fp16": {"build": lambda: wrap(Perceptron(1), dtype=torch.float16, mean=True)},
    "Use a GradScaler": {"build": lambda: wrap(Perceptron(1), dtype=None, mean=True), "loss": autocast_loss},
    "Adafactor gives other bits": {"optimizer": torch.optim.Adafactor},
    "does not deal the loader": {"batches": lambda: DataLoader(Rows(), batch_size=2)},
    "do not divide the epoch's 3 batches": {"batches": lambda: loader_of(3, 1)},
}


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("message", ERRORS)
def test_what_rule_7_does_not_allow_is_an_error_before_the_first_update(message):
    switch_on()
    case = ERRORS[message]
    model = case.get("build", lambda: wrap(Perceptron(1)))()
    optimizer, before = case.get("optimizer", torch.optim.SGD)(model.parameters()), weights_of(model)
    for batch in case.get("batches", lambda: feature_batches(2))():
        case.get("loss", square_loss)(model, batch).backward()
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same_bits(weights_of(model), before)


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
def test_a_loader_that_only_evaluates_is_no_finding():
    switch_on()
    model = wrap(Perceptron(1))
    with torch.no_grad():
        for batch in loader_of(8, 2):
            model(batch)
    square_loss(model, feature_batches(1)[0]).backward()
    assert isoshard.audit(model) == []


@pytest.mark.reproducible
@pytest.mark.ranks(2, transports=["shm"])
def test_fsdp1_and_bad_arguments_are_refused():
    switch_on()
    assert torch.are_deterministic_algorithms_enabled()
    with pytest.raises(RuntimeError, match="Use FSDP2"):
        fsdp.FullyShardedDataParallel(Perceptron(1))
    for seed in (1.5, "1", None, True, 1 << 64):
        with pytest.raises(ValueError, match="whole number"):
            isoshard.reproducible(seed)


@pytest.mark.ranks(1)
def test_the_switch_comes_before_the_model():
    model = wrap(Perceptron(1))
    with pytest.raises(RuntimeError, match="before building the model"):
        isoshard.reproducible()
    assert isoshard.stats(model).gathers == 0 and fsdp.fully_shard is not isoshard.fully_shard


class Around(torch.optim.Optimizer):
    """Steps another optimizer, as Lookahead does, by whatever way `reach` finds it."""

    def __init__(self, inner, reach):
        super().__init__(inner.param_groups, {})
        self.parts, self.reach = {"all": [inner]}, reach
        self.history, self.generator = [], torch.Generator()

    def step(self):
        self.history.append(torch.rand((), generator=self.generator))
        self.reach(self).step()


GLOBAL = []


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["shm"])
def test_audit_leaves_an_inner_optimizer_the_wrappers_state_and_all_hooks_alone():
    model, calls = wrap(Perceptron(1)), []
    square_loss(model, feature_batches(1)[0]).backward()
    before, inner = weights_of(model), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    GLOBAL[:] = [inner]
    inner.register_step_pre_hook(lambda *_: calls.append("its own"))
    ways = {"member": lambda outer: outer.parts["all"][0], "closure": lambda _: inner, "global": lambda _: GLOBAL[0]}
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        for way, reach in ways.items():
            state = (outer := Around(inner, reach)).generator.get_state()
            findings = isoshard.audit(model, outer)
            assert [each.severity for each in findings] == ([] if way == "member" else ["note"]), findings
            assert not outer.history and torch.equal(outer.generator.get_state(), state)
    GLOBAL.clear()
    assert not calls and not inner.state
    assert_same_bits(weights_of(model), before)
    (finding,) = isoshard.audit(model, Around(RowNorms(model.parameters()), ways["member"]))
    assert finding.is_error and "gives other bits" in finding.cause
