"""Rule 6: a declared tree gives its own bits on any ranks, hosts and deal."""

import os
import warnings

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import isoshard
import reference
import simulator
from checks import assert_same_bits, device, gradients_of, rank, ranks, run_backwards, wrap
from hosts import name_hosts
from models import LanguageModel, next_token_loss, token_batches
from on_devices import SET_UPS, report_on, shard
from places import DATA
from training import train

BF16 = torch.bfloat16


def small_model():
    return LanguageModel(layers=1, width=8)


def with_tree(model, fan_in):
    isoshard.set_reduction_tree(model, fan_in)
    return model


def tree_gradients(batches, fan_in, loss_of=next_token_loss, model=None, **options):
    return reference.gradients_on_tree(model or small_model(), loss_of, batches, fan_in, dtype=BF16, **options)


def run_dealt_step(model, batches, fan_in, loss_of=next_token_loss):
    sampler = isoshard.MicroBatchSampler(batches, 1, len(batches), shuffle=False, fan_in=fan_in)
    (step,) = sampler.steps(DataLoader(batches, batch_sampler=sampler, collate_fn=lambda rows: rows[0]))
    for _, batch in step.run(model):
        loss_of(model, batch).backward()
    return gradients_of(model)


@pytest.mark.ranks(1, 3, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_after_every_backward_grad_is_the_total_so_far_however_the_last_step_was_cleared(strategy):
    batches, fan_in = token_batches(3 * ranks()), (2, 2)
    model = with_tree(wrap(small_model(), strategy), fan_in)
    expected = [tree_gradients(batches[: wave * ranks()], fan_in) for wave in (1, 2, 3)]
    clearings = [
        model.zero_grad,
        lambda: model.zero_grad(set_to_none=False),
        lambda: [parameter.grad.data.zero_() for parameter in model.parameters()],
        lambda: None,
    ]
    for clear in clearings if device() == "cpu" else clearings[:2]:
        for batch, so_far in zip(batches[rank() :: ranks()], expected, strict=True):
            next_token_loss(model, batch).backward()
            assert_same_bits(gradients_of(model), so_far)
        clear()


@pytest.mark.ranks(2)
def test_a_change_to_grad_on_one_rank_starts_a_new_tree_on_all():
    batches, model = token_batches(8), with_tree(wrap(small_model()), (3,))
    start = run_backwards(model, batches=batches[:2])
    if rank() == 1:
        model.head.weight.grad.mul_(1)
    assert_same_bits(run_backwards(model, batches=batches[2:]), tree_gradients(batches[2:], (3,), start=start))


@pytest.mark.ranks(3, transports=["c10d"])
@pytest.mark.parametrize(("stored", "reduce_dtype"), [(BF16, None), (torch.float32, BF16), (torch.float64, None)])
def test_a_mean_divides_each_term_and_only_what_grad_shows_is_rounded(stored, reduce_dtype):
    batches = token_batches(12)
    expected = tree_gradients(batches, (2, 3), model=small_model().to(stored), divisor=3, reduce_dtype=reduce_dtype)
    model = with_tree(wrap(small_model().to(stored), mean=True, reduce_dtype=reduce_dtype), (2, 3))
    assert_same_bits(run_backwards(model, batches=batches), expected)
    model.zero_grad()
    assert_same_bits(run_dealt_step(model, batches, (2, 3)), expected)


class Optional(nn.Module):
    """Only some micro-batches use the second block, and none uses the third."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))

    def forward(self, k):
        x = self.blocks[0](torch.full((2, 5), k + 1.0).sin().to(BF16))
        aside = self.blocks[1](x)
        return (x if k in (2, 3, 7) else aside).float().square().sum()


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_unit_that_no_rank_uses_in_a_wave_keeps_its_place(strategy):
    batches, loss_of = list(range(12)), lambda model, k: model(k)
    model, expected = with_tree(wrap(Optional(), strategy), (3,)), tree_gradients(batches, (3,), loss_of, Optional())
    for run in (run_backwards, run_backwards, lambda *_: run_dealt_step(model, batches, (3,), loss_of)):
        assert_same_bits(run(model, loss_of, batches), expected)
        model.zero_grad()


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_backward_that_brings_the_model_no_gradient_takes_no_place(strategy):
    def build():
        torch.manual_seed(0)
        return nn.Linear(5, 5)

    def loss_of(model, k):
        x = torch.full((2, 5), k + 1.0).sin().to(BF16).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x)
        return model(x + slope).float().square().sum()

    batches, model = list(range(12)), with_tree(wrap(build(), strategy), (3,))
    expected = tree_gradients(batches, (3,), loss_of, build())
    assert_same_bits(run_dealt_step(model, batches, (3,), loss_of), expected)
    model.zero_grad()
    model.requires_grad_(False)(torch.ones(5, requires_grad=True)).sum().backward()
    assert_same_bits(run_backwards(model.requires_grad_(True), loss_of, batches), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_dealt_step_exchanges_once_for_each_branch_and_keeps_fillers_out(strategy):
    model = with_tree(wrap(small_model(), strategy), (3,))
    for count, exchanges in ((6, 1), (11, 2), (4, 2)):
        before, batches = isoshard.stats(model).exchanges, token_batches(count)
        assert_same_bits(run_dealt_step(model, batches, (3,)), tree_gradients(batches, (3,)))
        assert isoshard.stats(model).exchanges - before == 2 * exchanges
        model.zero_grad()


TWO_HOSTS = {
    "full": {},
    "replicate": None,
    "hsdp": {"mesh": (2, 2)},
    "replicas share a host": {"mesh": (4, 1)},
    "offload, hsdp": SET_UPS["offload, hsdp"],
}


def train_on_two_hosts(name):
    name_hosts(2)
    batches = token_batches(7)
    for fan_in in ((), (2, 2), (3,), (4,)):
        model, expected = with_tree(shard(small_model(), TWO_HOSTS[name]), fan_in), tree_gradients(batches, fan_in)
        for _ in range(3):
            assert_same_bits(run_dealt_step(model, batches, fan_in), expected)
            model.zero_grad()


@pytest.mark.ranks(4, transports=["auto"])
@pytest.mark.parametrize("name", ["full", "replicate", "hsdp", "replicas share a host"])
def test_two_hosts_give_the_trees_bits(name):
    train_on_two_hosts(name)


@pytest.mark.devices(simulator.DEVICE)
@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["full", "offload, hsdp"])
def test_two_hosts_of_accelerators_give_them_without_a_race(name):
    report_on(lambda: train_on_two_hosts(name))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_ranks_that_disagree_on_the_tree_are_told_so(strategy):
    model, batches = wrap(small_model(), strategy), token_batches(2)
    for _ in range(3):
        run_backwards(model, batches=batches)
    with pytest.raises(RuntimeError, match=r"the reduction tree is \(2,\) on rank 0 and \(3,\) on rank 1"):
        run_backwards(with_tree(model, (2 + rank(),)), batches=batches)
    model.zero_grad()
    assert_same_bits(
        run_backwards(with_tree(model, (2,)), batches=token_batches(6)), tree_gradients(token_batches(6), (2,))
    )


@pytest.mark.parametrize("fan_in", [4, "4", None, (0,), (2, -1), (2.0,), (True,), (2**70,), (2**30, 2**30), (2,) * 17])
def test_a_bad_shape_is_refused(fan_in):
    with pytest.raises(ValueError, match="fan_in"):
        isoshard.set_reduction_tree(wrap(nn.Linear(1, 1)), fan_in)


@pytest.mark.ranks(2, transports=["c10d"])
def test_what_cannot_follow_a_tree_is_refused():
    for model in (nn.Linear(1, 1), fsdp.fully_shard(nn.Linear(1, 1), mesh=init_device_mesh(device(), (2,)))):
        with pytest.raises(ValueError, match="only isoshard's own units"):
            isoshard.set_reduction_tree(model, (2,))
    with pytest.raises(RuntimeError, match=r"the sampler has fan_in=\(2,\), and the model's reduction tree is \(4,\)"):
        run_dealt_step(with_tree(wrap(small_model()), (4,)), token_batches(4), (2,))
    with pytest.raises(RuntimeError, match="the sampler has fan_in=.* on rank 0"):
        run_dealt_step(wrap(small_model()), token_batches(4), (2 + rank(),))
    os.environ["ISOSHARD_REDUCTION"] = "native"
    with pytest.raises(RuntimeError, match="cannot follow the reduction tree"):
        with_tree(wrap(small_model()), (2,))


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_a_step_that_is_left_within_a_branch_is_never_taken_for_a_whole_one(strategy):
    batches, model = token_batches(6), with_tree(wrap(small_model(), strategy), (3,))
    optimizer = isoshard.AdamW(model.parameters())

    def loss_that_stops(model, batch):
        if batch is batches[2 + 3 * rank()]:
            with pytest.raises(RuntimeError, match="no_sync cannot be used .* dealt by its reduction tree"):
                model.set_requires_gradient_sync(False)
            raise KeyError
        return next_token_loss(model, batch)

    with pytest.raises(KeyError):
        run_dealt_step(model, batches, (3,), loss_that_stops)
    with pytest.raises(RuntimeError, match="before the step's last micro-batch"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="stopped before the end of a branch"):
        run_backwards(model, batches=batches)
    optimizer.zero_grad()
    assert_same_bits(run_dealt_step(model, batches, (3,)), tree_gradients(batches, (3,)))


def train_on_hosts(ranks_per_host, **options):
    name_hosts(ranks_per_host)
    return train(**options)


def test_a_job_stopped_on_two_hosts_of_four_resumes_on_three_ranks_with_the_saved_tree(cluster, tmp_path):
    # In fp32: a few bf16 gradients often add up exactly, and then no tree can be told from another.
    (undisturbed,) = cluster.run(train, 0, until=4, fan_in=(4,), dtype=None)
    assert undisturbed != cluster.run(train, 0, until=4, dtype=None)[0]
    cluster.run(train_on_hosts, 8, ranks_per_host=4, until=2, fan_in=(4,), save=tmp_path, dtype=None)
    cluster.stop(range(4, 8))
    assert cluster.run(train, 3, until=4, resume=tmp_path, dtype=None) == [undisturbed] * 3


@pytest.mark.ranks(1)
def test_a_saved_tree_of_version_1_replaces_the_models_and_a_checkpoint_with_none_leaves_it():
    def gradient(layer):
        layer.zero_grad()
        for x in (2.0**24, 0.0, 1.0, 1.0):
            layer(torch.full((2,), x)).sum().backward()
        return gradients_of(layer)["weight"][0, 0].item() - 2**24

    layer = wrap(nn.Linear(2, 3), dtype=None)
    assert gradient(layer) == 0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "isoshard")
        isoshard.load(DATA / "checkpoint-v1-tree", layer)
        isoshard.load(DATA / "checkpoint-v1", layer)
    assert gradient(layer) == 2
    with pytest.warns(match=r"tree \(2,\) of .* replaces the model's \(3,\)"):
        isoshard.load(DATA / "checkpoint-v1-tree", with_tree(layer, (3,)))
    assert gradient(layer) == 2
