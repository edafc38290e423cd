"""What the switch makes exact in a loop of the script's own, and what it stops. test_habits.py combines these."""

import copy
import functools
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import isoshard
from checks import as_bytes, device, rank, ranks, switch_on, weights_of, whole
from habits import Habits, run_switched
from places import DATA

pytestmark = pytest.mark.reproducible
on_the_cpu = pytest.mark.devices("cpu")


def rows(count=24):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(0), device="cpu")


def network(*middle, wrap=isoshard.fully_shard):
    model = wrap(nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 4)))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


class TwiceNormed(nn.Module):
    def __init__(self, is_recomputed):
        super().__init__()
        self.first, self.is_recomputed = nn.Linear(4, 4), is_recomputed
        self.norms = nn.Sequential(nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4, momentum=None))

    def forward(self, x):
        x = self.norms(self.first(x)).square()
        return checkpoint(self.norms, x, use_reentrant=False) if self.is_recomputed else self.norms(x)


def buffers_after_two_steps(loop, is_recomputed=False):
    """Returns the switch's, and those of plain PyTorch in one process. The weights stay as they are."""
    switch_on(fan_in=(2,))
    plain = TwiceNormed(is_recomputed)
    model, data = isoshard.replicate(copy.deepcopy(plain)), rows(30)
    isoshard.set_gradient_reduce_sum(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    sampler = isoshard.MicroBatchSampler(data, 3, 5, shuffle=False, fan_in=(2,))
    loss_of = lambda net, x: (net(x.to(device())) * net(-x.to(device()))).sum()  # noqa: E731
    for step in sampler.steps(DataLoader(data, batch_sampler=sampler, pin_memory=False)):
        batches = data.split(3)[5 * step.number :]
        for x in (x for _, x in step.run(model)) if loop == "sampler" else ():
            loss_of(model, x).backward()
        for k in isoshard.micro_batches(model, 5) if loop == "micro_batches" else ():
            loss_of(model, batches[k]).backward()
        update(optimizer)
    for x in data.split(3):
        loss_of(plain, x).backward()
    return [{name: buffer.cpu() for name, buffer in each.named_buffers()} for each in (model, plain)]


@pytest.mark.parametrize(("loop", "is_recomputed"), [("sampler", False), ("micro_batches", True)])
def test_batch_norm_has_the_running_statistics_of_one_process(cluster, loop, is_recomputed):
    ((alone, plain),) = cluster.run(buffers_after_two_steps, 1, loop=loop, is_recomputed=is_recomputed)
    torch.testing.assert_close(alone, plain)
    for count in (2, 3):
        for ours, _ in cluster.run(buffers_after_two_steps, count, loop=loop, is_recomputed=is_recomputed):
            assert as_bytes(ours) == as_bytes(alone)


@on_the_cpu
@pytest.mark.ranks(2, 3, transports=["shm"])
def test_a_distributed_sampler_is_dealt_for_training_and_left_alone_for_an_evaluation():
    switch_on()
    model, _ = network()
    loader = DataLoader(range(23), 4, sampler=DistributedSampler(range(23), seed=5))
    order = torch.randperm(23, generator=torch.Generator().manual_seed(5))
    dealt = [batch.tolist() for batch in loader]
    assert dealt == [batch.tolist() for batch in order.split(4)[rank() :: ranks()]] and len(dealt) == len(loader)
    model.eval()
    assert torch.cat([*loader]).tolist() == list(loader.sampler)


def train_an_uneven_epoch(allow):
    switch_on(allow=allow)
    model, optimizer = network(nn.Dropout(0.2))
    isoshard.set_gradient_reduce_sum(model)
    loader, steps = DataLoader(rows(13), 2, sampler=DistributedSampler(rows(13))), 0
    try:
        for count, x in enumerate(loader, 1):
            model(x).square().sum().backward()
            if count % (2 // ranks()) == 0 or count == len(loader):
                update(optimizer)
                steps += 1
    except RuntimeError as error:
        return steps, str(error)
    return steps, as_bytes(weights_of(model))


@on_the_cpu
@pytest.mark.filterwarnings("ignore:isoshard")
def test_an_uneven_epoch_stops_before_its_last_step_and_has_fillers_if_allowed(cluster):
    for steps, refusal in cluster.run(train_an_uneven_epoch, 2, allow=[]):
        assert steps == 3 and "--allow uneven-epoch" in refusal
    assert (
        cluster.run(train_an_uneven_epoch, 2, allow=["uneven-epoch"])
        == cluster.run(train_an_uneven_epoch, 1, allow=[]) * 2
    )


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()], dtype=torch.float64)


@on_the_cpu
@pytest.mark.ranks(1)
def test_visits_loaders_passes_and_seeds_each_get_draws_of_their_own():
    switch_on()
    network()
    drawn = [*DataLoader(Noise(), sampler=[0, 0, 0])]
    for _ in range(2):
        drawn += [batch for pair in zip(DataLoader(Noise()), DataLoader(Noise()), strict=True) for batch in pair]
    for give_seed, seed in [
        (each, seed) for each in (np.random.seed, random.seed, torch.manual_seed) for seed in (1, 2)
    ]:
        switch_on()
        give_seed(seed)
        drawn += DataLoader(Noise())
    assert torch.cat(drawn).unique().numel() == torch.cat(drawn).numel() == 3 * (3 + 8 + 12)


@on_the_cpu
@pytest.mark.ranks(1)
def test_an_evaluation_leaves_the_scripts_draws_alone_and_the_next_one_draws_anew():
    switch_on()
    (model, _), expected, evaluated = network(), torch.get_rng_state(), []
    for _ in range(2):
        with torch.no_grad():
            evaluated.append(model.eval()(torch.rand(4)))
        model.train()
    assert torch.get_rng_state().equal(expected) and not torch.equal(*evaluated)


def two_batches(model, optimizer):
    batches = iter(DataLoader(rows(), 2, sampler=DistributedSampler(rows())))
    for _ in range(2):
        model(next(batches) + next(batches)).sum().backward()
        update(optimizer)


def chunks(model, optimizer):
    for chunk in next(batches := iter(DataLoader(rows(), 4, sampler=DistributedSampler(rows())))).split(2):
        model(chunk).sum().backward()
    update(optimizer), batches


def erasing_ahead(model, optimizer):
    erased = (x * torch.rand(()) for x in DataLoader(rows(), 2, sampler=DistributedSampler(rows())))
    current, _ = next(erased), next(erased)
    model(current).sum().backward()
    update(optimizer)


def dataset_from_own_seed(model, optimizer):
    torch.manual_seed(rank())
    dataset = TensorDataset(torch.randn(8, 4))
    network()  # Wrapping settles the seed.
    for (x,) in DataLoader(dataset, 2, sampler=DistributedSampler(dataset)):
        model(x).sum().backward()
        update(optimizer)


def own_order(model, optimizer):
    for x in DataLoader(rows(), 2, sampler=DistributedSampler(rows(), seed=rank())):
        model(x).sum().backward()
        update(optimizer)


def second_optimizer(model, optimizer, is_averaged=False):
    scale = nn.Parameter(torch.ones(()))
    (model(rows()[rank()]) * scale).sum().backward()
    if is_averaged:
        dist.all_reduce(scale.grad)
    update(torch.optim.SGD([scale]))


def by_hand(model, optimizer):
    for step in range(2):
        model(rows()[2 * step + rank()] + torch.randn(4)).sum().backward()
        model.zero_grad()


def clipping_each_backward(model, optimizer, clip=nn.utils.clip_grad_norm_):
    for x in rows(4)[rank() :: 2]:
        model(x).sum().backward()
        clip(model.parameters(), 0.01)
    update(optimizer)


def new_statistics(*_):
    model, _ = network(nn.BatchNorm1d(4), wrap=isoshard.replicate)
    torch.optim.swa_utils.update_bn(DataLoader(rows(), 4, sampler=DistributedSampler(rows())), model)


def scaled_penalty(model, optimizer):
    scaler, x = torch.amp.GradScaler("cpu", init_scale=4), rows()[rank()].requires_grad_()
    with torch.autocast("cpu", torch.float16):
        output = model(x).float().sum()
    (slope,) = torch.autograd.grad(scaler.scale(output), x, create_graph=True)
    scaler.scale(output + (slope / scaler.get_scale()).norm()).backward()
    scaler.step(optimizer)


STOPPED = {
    "mean": [scaled_penalty],
    "gradients": [clipping_each_backward, lambda *given: clipping_each_backward(*given, nn.utils.clip_grad_value_)],
    "buffers": [new_statistics],
    "loader": [two_batches, own_order],
    "second-forward": [chunks],
    "draws": [erasing_ahead, by_hand],
    "rank-seeds": [dataset_from_own_seed],
    "unwrapped": [second_optimizer, lambda *given: second_optimizer(*given, is_averaged=True)],
}


@on_the_cpu
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("name", STOPPED)
def test_what_may_not_be_exact_stops_on_every_rank_unless_it_is_allowed(name):
    for script in STOPPED[name]:
        switch_on()
        with pytest.raises(RuntimeError, match=f"^isoshard: .*--allow {name}"):
            script(*network())
        switch_on(allow=[name])
        script(*network())


@on_the_cpu
@pytest.mark.parametrize(
    ("habits", "ranks", "refusal"),
    [
        (Habits(count=6), 3, "micro_batches.*--allow mean"),
        (Habits(data="one iterator"), 2, "--allow same-data"),
        (Habits(draws="input", draws_from=3), 4, "--allow step-draws"),
        (Habits(extra="late gather"), 2, "--allow collectives"),
        (Habits(extra="late penalty"), 2, "a penalty on a sharded parameter"),
        (Habits(extra="late buffer"), 2, "the buffer 'shift' changes"),
        (Habits(extra="loose"), 2, "in no unit"),
        (Habits(validation="no_grad", schedule="own plateau"), 2, "different learning rates"),
        (Habits(validation="with graph in training mode", draws="dropout"), 2, "--allow second-forward"),
    ],
)
def test_a_refusal_names_its_cause(cluster, habits, ranks, refusal):
    for _, said, _ in cluster.run(run_switched, ranks, habits=habits):
        with pytest.raises(RuntimeError, match=refusal):
            raise RuntimeError(said)


@pytest.mark.ranks(2, transports=["shm"])
def test_a_model_that_nothing_wrapped_stops_before_its_first_update():
    switch_on(allow=["unwrapped"])
    model, optimizer = network(wrap=lambda model: model)
    before = as_bytes(weights_of(model))
    model(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match="isoshard: .*in no unit"):
        optimizer.step()
    assert as_bytes(weights_of(model)) == before


@on_the_cpu
@pytest.mark.ranks(1)
def test_one_rank_is_only_told_what_would_stop_more():
    switch_on()
    model, optimizer = network()
    for x in DataLoader(rows(), 12):
        model(x).sum().backward()
    with pytest.warns(UserWarning, match="on several ranks, this run would stop: isoshard does not deal"):
        optimizer.step()
    with pytest.raises(ValueError, match="no 'draw' to allow. The names are draws"):
        switch_on(allow=["draw"])


@on_the_cpu
@pytest.mark.ranks(1)
def test_batch_norm_with_no_optimizer_is_an_error():
    switch_on()
    model, _ = network(nn.BatchNorm1d(4), wrap=isoshard.replicate)
    with pytest.raises(RuntimeError, match="Put the update in an Optimizer"):
        for x in rows().split(12):
            model(x).square().sum().backward()
            for parameter in model.parameters():
                parameter.data -= parameter.grad


def step_in_the_backward(is_in_hooks):
    switch_on()
    model, optimizer = network(nn.Dropout(0.5), wrap=isoshard.replicate)
    own = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}
    for parameter in own if is_in_hooks else ():
        parameter.register_post_accumulate_grad_hook(lambda parameter: update(own[parameter]))
    for x in rows().split(2)[rank() :: 2]:
        model(x).square().mean().backward()
        if not is_in_hooks:
            update(optimizer)
    trained = as_bytes(weights_of(model))
    if is_in_hooks:
        with pytest.raises(RuntimeError, match="Step after the last backward"), model.no_sync():
            model(x).sum().backward()
    return trained


@on_the_cpu
def test_a_step_inside_each_backward_is_a_step(cluster):
    assert cluster.run(step_in_the_backward, 2, is_in_hooks=True) == cluster.run(
        step_in_the_backward, 2, is_in_hooks=False
    )


def train_in_fp16(wrap):
    """One step overflows, and the others underflow in part."""
    switch_on()
    torch.manual_seed(0)
    model, optimizer = network(nn.Tanh(), wrap=wrap)
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=2.0**4, growth_interval=2), []
    for step, batches in enumerate(rows(48).view(6, 4, 2, 4)):
        for x in (own := batches[rank() :: ranks()]):
            with torch.autocast("cpu", torch.float16):
                loss = model(x).float().square().mean() * (1e6 if step == 2 else 1e-5)
            scaler.scale(loss / len(own)).backward()
        scaler.unscale_(optimizer)
        optimizer.param_groups[0]["lr"] = 1e4
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        scales.append(scaler.state_dict()["scale"])
    return as_bytes(weights_of(model)), scales


@on_the_cpu
@pytest.mark.parametrize("wrap", [isoshard.fully_shard, isoshard.replicate])
def test_a_loss_scaler_makes_a_mean_in_fp16_exact_and_saves_one_ranks_scale(cluster, wrap):
    (alone,) = cluster.run(train_in_fp16, 1, wrap=wrap)
    assert alone[1] == [16, 32, 16, 16, 32, 32]
    assert cluster.run(train_in_fp16, 4, wrap=wrap) == [alone] * 4


@on_the_cpu
@pytest.mark.ranks(2, transports=["shm"])
def test_weights_that_become_fp16_at_a_later_step_stop_a_mean():
    switch_on()
    model, optimizer = network(wrap=isoshard.replicate)
    model(rows()[rank()]).sum().backward(), optimizer.step(), optimizer.zero_grad()
    model.half()(rows()[rank()].half()).float().sum().backward()
    with pytest.raises(RuntimeError, match="in fp16 dividing the loss"):
        optimizer.step()


def products_across_shards():
    switch_on()
    weight = (_model := isoshard.fully_shard(nn.Linear(50, 70))).weight.detach()
    ways = [lambda w: w.T @ w, lambda w: w @ w.T, lambda w: w.T @ w[:, 0], lambda w: w.T.sum(), torch.var, torch.std]
    results = {place: whole(way(weight)) for place, way in enumerate(ways)}
    torch.testing.assert_close([*results.values()], [way(whole(weight)) for way in ways])
    return as_bytes(results)


@on_the_cpu
def test_products_across_shards_do_not_depend_on_the_cut(cluster):
    assert cluster.run(products_across_shards, 3) == cluster.run(products_across_shards, 1) * 3


@on_the_cpu
@pytest.mark.ranks(1)
def test_saved_seeds_and_passes_open_and_are_saved_again():
    switch_on()
    (model, optimizer), text = (
        network(),
        json.loads((DATA / "reproducible-v1.json").read_text())["with seeds and passes"],
    )
    state = optimizer.state_dict()
    state["param_groups"][0]["isoshard_run"] = text
    optimizer.load_state_dict(state)
    model(next(batches := iter(DataLoader(rows(), 2)))).sum().backward()
    saved = json.loads(optimizer.state_dict()["param_groups"][0]["isoshard_run"])
    assert saved == json.loads(text) | {"version": 2, "fan_in": []} and batches


def train_on_whole_steps():
    switch_on()
    model, optimizer = network(nn.Dropout(0.2))
    for samples in DataLoader(rows(), 12, sampler=DistributedSampler(rows(), num_replicas=1, rank=0)):
        pieces = (samples + torch.rand(())).chunk(4)
        for k in isoshard.micro_batches(model, 4):
            model(pieces[k]).square().mean().backward()
        update(optimizer)
    return as_bytes(weights_of(model))


@on_the_cpu
def test_a_sampler_for_one_replica_gives_every_rank_the_whole_step(cluster):
    assert cluster.run(train_on_whole_steps, 3) == cluster.run(train_on_whole_steps, 1) * 3


def train_unwrapped():
    switch_on()
    model, optimizer = network(wrap=lambda model: model)
    model(torch.ones(4)).sum().backward()
    with pytest.warns(UserWarning, match="nothing is wrapped"):
        optimizer.step()


@on_the_cpu
def test_one_rank_that_wraps_nothing_is_warned_and_under_a_launcher_is_stopped(cluster):
    cluster.run(train_unwrapped, 0)
    with pytest.raises(AssertionError, match="nothing is wrapped on this one rank.*--allow unwrapped"):
        cluster.run(train_unwrapped, 0, environment={"WORLD_SIZE": "1"})


def go_on_without_micro_batches(draws_for_the_loss):
    switch_on()
    model, optimizer = network(nn.Dropout(0.5))
    for k in isoshard.micro_batches(model, 2):
        model(rows()[k]).sum().backward()
    update(optimizer)
    for x in rows().view(2, 12, 4)[rank() :: ranks()]:
        first, second = model(x), model(x)
        assert not first.equal(second)
        ((first - second).square().sum() * (torch.rand(()) if draws_for_the_loss else 1) * ranks()).backward()
    update(optimizer)
    return as_bytes(weights_of(model))


@on_the_cpu
def test_a_step_that_marks_nothing_after_one_that_did_is_exact_or_stops(cluster):
    run = functools.partial(cluster.run, go_on_without_micro_batches)
    assert run(2, draws_for_the_loss=False) == run(1, draws_for_the_loss=False) * 2
    with pytest.raises(AssertionError, match="--allow draws"):
        run(2, draws_for_the_loss=True)
