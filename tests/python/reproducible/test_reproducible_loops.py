"""Ordinary loops under the switch: the same weights on any rank count, and after a resume."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import isoshard
import reference
from checks import as_bytes, assert_close, assert_same_bits, device, rank, ranks, switch_on, weights_of, wrap
from models import LanguageModel, next_token_loss, token_batches
from places import DATA

pytestmark = pytest.mark.reproducible
MICRO_BATCHES = 4
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-2),
    "fused adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-2, fused=True),
    "fused sgd": lambda parameters: torch.optim.SGD(parameters, 1e-2, momentum=0.9, fused=True),
    "muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2], 1e-2),
}


class Noisy(LanguageModel):
    """It draws from every generator."""

    def __init__(self, is_recomputed=False):
        nn.Module.__init__(self)
        with torch.random.fork_rng([]):
            parts = LanguageModel(layers=2, width=10).to("meta")
        self.embed, self.blocks, self.head = parts.embed, parts.blocks, parts.head
        self.is_recomputed, self.draws = is_recomputed, []

    def run_blocks(self, x):
        self.draws.append((torch.rand(()).item(), random.random(), np.random.rand()))
        x = x * (1 + sum(self.draws[-1]) / 10)
        for block in self.blocks:
            run = lambda x, block=block: block(F.dropout(x, 0.2, self.training))  # noqa: E731
            x = checkpoint(run, x, use_reentrant=False) if self.is_recomputed else run(x)
        return x


def built(**options):
    model = Noisy(**options)
    for module in [*model.blocks, model]:
        fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    for module in model.to_empty(device=device()).modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def checkpoint_by(way, is_saving, folder, model, optimizer):
    if way == "isoshard":
        return (isoshard.save if is_saving else isoshard.load)(folder, model, optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.save if is_saving else dcp.load)(state, checkpoint_id=folder)
    if not is_saving:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def train(steps=range(3), seed=0, own_seed=None, optimizer="adamw", save=None, resume=None, evaluates=False, **options):
    """It would be the same for FSDP2. Returns the weights, and what each micro-batch drew."""
    switch_on(seed, allow=["rank-seeds"] if own_seed else [])
    if own_seed is not None:
        torch.manual_seed(own_seed + rank())
    model = built(**options)
    optimizer, batches = OPTIMIZERS[optimizer](model.parameters()), token_batches(3 * MICRO_BATCHES)
    if resume:
        checkpoint_by(resume[0], False, resume[1], model, optimizer)
    for step in steps:
        mine = batches[step * MICRO_BATCHES :][rank() : MICRO_BATCHES : ranks()]
        for batch in mine:
            model.set_requires_gradient_sync(batch is mine[-1])
            (next_token_loss(model, batch) / len(mine)).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor() > 0.1
        optimizer.step()
        model.zero_grad()
        if evaluates:
            with torch.no_grad():
                model.eval()(batches[0])
            model.train().draws.pop()
            model.reshard()
    if save:
        checkpoint_by(save[0], True, save[1], model, optimizer)
    return as_bytes(weights_of(model)), model.draws


def test_one_process_and_any_ranks_give_the_same_weights_and_no_two_micro_batches_draw_alike(cluster):
    ((weights, draws),) = cluster.run(train, 0)
    assert len({number for each in draws for number in each}) == 3 * 3 * MICRO_BATCHES
    for count, transport in ((1, "auto"), (2, "c10d"), (4, "shm")):
        for place, result in enumerate(cluster.run(train, count, transport)):
            assert result == (weights, draws[place::count])


@pytest.mark.parametrize("change", [{"evaluates": True}, {"is_recomputed": True}], ids=str)
def test_evaluation_and_activation_checkpointing_change_no_bit(cluster, change):
    assert cluster.run(train, 2, **change)[0][0] == cluster.run(train, 0)[0][0]


@pytest.mark.parametrize("optimizer", list(OPTIMIZERS)[1:])
def test_updates_that_depend_on_the_cut_in_torch_do_not_here(cluster, optimizer):
    assert cluster.run(train, 4, optimizer=optimizer)[0][0] == cluster.run(train, 0, optimizer=optimizer)[0][0]


def test_rank_0s_manual_seed_replaces_the_switchs(cluster):
    ((plain, _),), ((by_switch, _),) = (cluster.run(train, 0, seed=seed) for seed in (0, 7))
    assert plain != by_switch == cluster.run(train, 2, own_seed=7)[1][0]


@pytest.mark.parametrize("way", ["isoshard", "dcp"])
def test_the_step_and_the_seed_survive_a_resume_on_another_rank_count(cluster, way, tmp_path):
    cluster.run(train, 2, steps=range(1), seed=3, save=(way, tmp_path / "saved"))
    resumed = cluster.run(train, 4, steps=range(1, 3), seed=4, resume=(way, tmp_path / "saved"))
    assert resumed[0][0] == cluster.run(train, 0, seed=3)[0][0]


def first_draws_after_loading(text):
    switch_on()
    model = built()
    optimizer = torch.optim.SGD(model.parameters())
    state = optimizer.state_dict()
    state["param_groups"][0]["isoshard_run"] = text
    optimizer.load_state_dict(state)
    model(token_batches(1)[0])
    return model.draws[0]


def test_version_1_of_a_runs_state_opens_and_a_later_one_is_refused(cluster):
    saved = json.loads((DATA / "reproducible-v1.json").read_text())
    (drawn,) = cluster.run(first_draws_after_loading, 0, text=saved["isoshard_run"])
    assert drawn == cluster.run(train, 0, seed=3)[0][1][2 * MICRO_BATCHES]
    assert drawn[1] == random.Random(reference.seed("forward", 3, 2, 0, 0)).random()
    with pytest.raises(AssertionError, match="has version 3. Upgrade isoshard"):
        cluster.run(first_draws_after_loading, 0, text='{"version": 3}')


@pytest.mark.devices("cpu", "cuda")  # The simulator's fused updates are the CPU's, which the switch rightly refuses.
@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("name", ["adamw", "fused adamw", "fused sgd"])
def test_with_nothing_random_the_steps_are_plain_pytorchs(name):
    switch_on()
    plain, model = LanguageModel(layers=1, width=8), wrap(LanguageModel(layers=1, width=8), dtype=None, mean=True)
    # Another implementation than the one that the switch replaces.
    stock = torch.optim.SGD(plain.parameters(), 1e-2, momentum=0.9) if "sgd" in name else None
    optimizers = stock or OPTIMIZERS["adamw"](plain.parameters()), OPTIMIZERS[name](model.parameters())
    for batches in (token_batches(4), token_batches(8)[4:]):
        gradients = reference.gradients_on_tree(plain, next_token_loss, batches, (), divisor=2)
        for key, parameter in plain.named_parameters():
            parameter.grad = gradients[key]
        for batch in batches[rank() :: 2]:
            next_token_loss(model, batch).backward()
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm()
        ours = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        assert ours.full_tensor() == norm.float()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if name != "adamw":
            return assert_close(weights_of(model), weights_of(plain), 1e-6)
        assert_same_bits(weights_of(model), weights_of(plain))


def noisy_row(rows):
    return torch.stack(rows).roll(random.randrange(5), 1).roll(int(torch.randint(5, ())), 1)


def train_from_a_loader(workers=0):
    switch_on()
    model, rows = built(), [row for batch in token_batches(4) for row in batch]
    optimizer, sampler = OPTIMIZERS["adamw"](model.parameters()), DistributedSampler(rows)
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader, accumulation = DataLoader(rows, sampler=sampler, collate_fn=noisy_row, **options), MICRO_BATCHES // ranks()
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for index, batch in enumerate(loader, 1):
            weight = torch.rand(())  # As a diffusion model's noise.
            (next_token_loss(model, batch) * weight / accumulation).backward()
            if index % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
    return as_bytes(weights_of(model))


@pytest.mark.devices("cpu")
def test_a_random_collator_and_draws_before_the_forward_follow_the_micro_batch(cluster):
    (alone,) = cluster.run(train_from_a_loader, 1)
    assert cluster.run(train_from_a_loader, 4)[0] == alone == cluster.run(train_from_a_loader, 2, workers=1)[0]


@pytest.mark.ranks(2, transports=["shm"])
def test_outside_micro_batches_all_ranks_still_draw_alike():
    switch_on(allow=["step-draws"])
    model = built()
    optimizer, drawn = torch.optim.SGD(model.parameters()), []
    for batch in token_batches(6)[rank() :: 2]:
        next_token_loss(model, batch).backward()
        optimizer.step()
        drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))
    torch.distributed.all_gather_object(everyone := [None, None], drawn)
    assert everyone[0] == everyone[1] and len(set(drawn)) == 3


@pytest.mark.ranks(2, transports=["shm"])
@pytest.mark.parametrize("library", ["torch", "NumPy", "Python"])
def test_a_draw_between_micro_batches_is_an_error(library):
    switch_on()
    model, draw = built(), {"torch": torch.rand, "NumPy": np.random.rand, "Python": random.randrange}[library]
    for batch in token_batches(4)[rank() :: 2]:
        next_token_loss(model, batch).backward()
        draw(3)
    with pytest.raises(RuntimeError, match="draws random numbers between two micro-batches"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.devices("cpu")
@pytest.mark.ranks(1)
def test_a_thread_that_reads_ahead_reseeds_nothing_and_is_noted():
    switch_on()
    model, before = built(), torch.get_rng_state()
    loader = DataLoader(token_batches(2), batch_size=None, generator=torch.Generator())
    with ThreadPoolExecutor(1) as pool:
        batches = pool.submit(iter, loader).result()
        batch = pool.submit(next, batches).result()
    assert torch.equal(torch.get_rng_state(), before)
    next_token_loss(model, batch).backward()
    assert any("a second thread reads the loader" in finding.cause for finding in isoshard.audit(model))
