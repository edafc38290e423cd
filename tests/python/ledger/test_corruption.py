"""A rank that computes or stores wrongly is named while the job runs."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from checks import assert_same_bits, rank, ranks, weights_of, wrap
from ledgers import Flip, batch_of, build, loss_of, train

pytestmark = pytest.mark.devices("cpu")


class Faulty(nn.Module):
    """It stands for hardware that now and then gets its last bits wrong."""

    def __init__(self):
        super().__init__()
        self.faults_left, self.phase = 0, "backward"

    def forward(self, x):
        if self.faults_left > 0:
            self.faults_left -= 1
            if self.phase == "forward":
                return x * (1 + 2**-20)
            x = x.clone()
            x.register_hook(lambda gradient: gradient * (1 + 2**-20))
        return x


class WithLoss(nn.Module):
    """As in transformers, one output leads to another."""

    def __init__(self):
        super().__init__()
        self.layers, self.norm = build(dropout=0.3).insert(1, Faulty()), nn.BatchNorm1d(6)

    def forward(self, x, scale=1.0):
        logits = self.norm(self.layers(x))
        return {"loss": logits.pow(4).sum() * scale, "logits": logits}


def train_with_faults(path, faults=0, from_step=0, victim=1, every=1):
    model = WithLoss()
    wrap(model, dtype=None, units=list(model.layers[::2]), mean=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank())
    with isoshard.Ledger(path, model, recheck_every=every):
        for step in range(4):
            model.layers[1].faults_left += faults * ((step, rank()) == (from_step, victim))
            for k in range(rank(), 2 * ranks(), ranks()):
                with torch.autocast("cpu", enabled=not faults):
                    outputs = model(batch_of(step, k), scale=0.5)
                (outputs["loss"] + outputs["logits"].sin().sum()).backward()
            optimizer.step(lambda: None) if step % 2 else optimizer.step()
            optimizer.zero_grad()
    return weights_of(model) | dict(model.named_buffers()) | {"generator": torch.get_rng_state()}


@pytest.mark.ranks(1, 3)
def test_rechecks_raise_no_false_alarm_and_change_no_bit(tmp_path):
    assert_same_bits(train_with_faults(tmp_path / "on"), train_with_faults(tmp_path / "off", every=None))


@pytest.mark.ranks(3, transports=["shm"])
@pytest.mark.parametrize(
    "options, words",
    [
        ({"faults": 99, "from_step": 2}, "rank 2's micro-batch 2, and rank 1 got other gradients than the majority"),
        ({"faults": 99, "from_step": 1}, "rank 1's micro-batch 1, and rank 1 got other gradients than the majority"),
        ({"faults": 1, "from_step": 1}, "They agree, so rank 1 computed it wrongly at first"),
        ({"faults": 1, "victim": 0}, "first check, so the model is probably not repeatable"),
    ],
)
def test_the_faulty_rank_is_named_on_every_rank(tmp_path, options, words):
    with pytest.raises(RuntimeError, match=words):
        train_with_faults(tmp_path / "ledger", **options)


@pytest.mark.ranks(2, transports=["shm"])
def test_two_ranks_that_disagree_are_both_named(tmp_path):
    with pytest.raises(RuntimeError, match="No majority says which of ranks 0, 1 is right"):
        train_with_faults(tmp_path / "ledger", faults=99, from_step=2)


@pytest.mark.ranks(3, transports=["shm"])
@pytest.mark.parametrize("faults", [0, 1])
def test_fillers_check_for_nothing_until_a_third_opinion_is_needed(tmp_path, faults):
    model, data, forwards = build().insert(1, Faulty()), [batch_of(0, number)[0] for number in range(40)], []
    model[1].phase = "forward"
    wrap(model, dtype=None, units=[]).register_forward_hook(lambda *_: forwards.append(sampler.next_step - 1))
    sampler, optimizer = isoshard.MicroBatchSampler(data, 1, 4), isoshard.AdamW(model.parameters())

    def run():
        for step in sampler.steps(torch.utils.data.DataLoader(data, batch_sampler=sampler), until=7):
            model[1].faults_left = 99 * faults * (step.number >= 3 and rank() == 2)
            for _, batch in step.run(model):
                loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    with isoshard.Ledger(tmp_path / "ledger", model, recheck_every=2):
        if faults:
            with pytest.raises(RuntimeError, match="rank 2 got other gradients than the majority"):
                run()
        else:
            run()
    assert [step for step in range(7) if forwards.count(step) == 3] == ([0, 4] if faults else [0])


@pytest.mark.ranks(3, transports=["shm"])
def test_a_replica_whose_weight_has_changed_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="step 2, the replicas of '1.0.weight' .* Rank 1 differs from the majority"):
        train(tmp_path / "ledger", "replicate", flip=Flip("weights", 2, micro_batch=1))


@pytest.mark.ranks(4, transports=["shm"])
def test_under_hsdp_the_ranks_that_hold_one_shard_are_compared(tmp_path):
    model = isoshard.fully_shard(build(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match="step 2, .* which of ranks 1, 3"), isoshard.Ledger(tmp_path / "l", model):
        for step in range(3):
            Flip("weights", 0).of(model[0][0].bias) if (step, rank()) == (2, 3) else None
            loss_of(model, batch_of(step, rank())).backward()
            optimizer.step()


def test_what_cannot_be_rechecked_is_refused(tmp_path):
    model = wrap(build())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with isoshard.Ledger(tmp_path / "ledger", model, recheck_every=5):
        (loss_of(model, batch_of(0, 0)) + loss_of(model, batch_of(0, 1))).backward()
        with pytest.raises(RuntimeError, match="several forwards or backwards"):
            optimizer.step()
