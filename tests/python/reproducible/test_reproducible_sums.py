"""Rule 7's gradients, against plain PyTorch."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import isoshard
import reference
from checks import as_bytes, assert_same_bits, device, gradients_of, rank, ranks, run_backwards, switch_on, whole, wrap
from isoshard._torch import internals
from isoshard._torch.internals import without_handler
from models import LanguageModel, next_token_loss, token_batches
from reference import DEFAULT_FAN_IN

pytestmark = pytest.mark.reproducible
BF16 = torch.bfloat16


def small_model(stored=torch.float32):
    return LanguageModel(layers=1, width=8).to(stored)


def expected_for(batches, fan_in=DEFAULT_FAN_IN, loss_of=next_token_loss, stored=torch.float32, **options):
    return reference.gradients_on_tree(small_model(stored), loss_of, batches, fan_in, dtype=BF16, **options)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("strategy", ["full", "replicate"])
@pytest.mark.parametrize(("stored", "fan_in"), [(torch.float32, ()), (BF16, ()), (BF16, (2, 2))])
def test_a_mean_that_accumulates_without_synchronisation_is_the_ordered_sum(strategy, stored, fan_in):
    switch_on(fan_in=fan_in)
    batches = token_batches(6)
    expected = expected_for(batches, fan_in, stored=stored, divisor=ranks())
    model, mine = wrap(small_model(stored), strategy, mean=True), batches[rank() :: ranks()]
    for _ in range(3):  # The last is replayed.
        for batch in mine:
            model.set_requires_gradient_sync(batch is mine[-1])
            next_token_loss(model, batch).backward()
        assert_same_bits(gradients_of(model), expected)
        model.zero_grad()


@pytest.mark.ranks(4, transports=["shm"])
def test_replicas_that_do_not_all_reduce_change_no_bit():
    switch_on()
    batches, model = token_batches(8), small_model()
    mesh = init_device_mesh(device(), (2, 2), mesh_dim_names=("replicate", "shard"))
    isoshard.fully_shard(model, mesh=mesh, mp_policy=isoshard.MixedPrecisionPolicy(BF16))
    for is_last, batch in enumerate(batches[rank() :: 4]):
        model.set_requires_all_reduce(bool(is_last))
        next_token_loss(model, batch).backward()
    assert_same_bits(gradients_of(model), expected_for(batches, divisor=4))


@pytest.mark.ranks(2, transports=["shm"])
def test_unequal_counts_under_no_sync_are_an_error_on_every_rank():
    switch_on()
    model = wrap(small_model(), "replicate")
    with pytest.raises(RuntimeError, match="same number of backwards under no_sync"):
        for index, batch in enumerate(token_batches(2 + rank())):
            with model.no_sync() if index <= rank() else contextlib.nullcontext():
                next_token_loss(model, batch).backward()


def loss_at(position, logits, tokens):
    return F.cross_entropy(logits[:, position].float(), tokens[:, position + 1], reduction="sum")


def added(sums, stored):
    totals = {name: [each[name] for each in sums if each[name] is not None] for name in sums[0]}
    return {name: functools.reduce(torch.add, terms).to(stored) for name, terms in totals.items()}


@pytest.mark.ranks(1, 2, 3, transports=["shm"])
@pytest.mark.parametrize(("strategy", "stored", "fan_in"), [("full", torch.float32, ()), ("replicate", BF16, (2,))])
def test_each_place_in_a_micro_batch_has_a_sum_of_its_own_and_those_are_added_in_order(strategy, stored, fan_in):
    switch_on(fan_in=fan_in)
    batches, wide = token_batches(6), small_model(stored).float()
    sums = [
        reference.gradients_on_tree(wide, lambda m, t, p=p: loss_at(p, m(t), t), batches, fan_in, dtype=BF16)
        for p in range(3)
    ]
    model = wrap(small_model(stored), strategy)
    for _ in range(2):
        for tokens in batches[rank() :: ranks()]:
            logits = model(tokens)
            for position in range(3):
                loss_at(position, logits, tokens).backward(retain_graph=position < 2)
        assert_same_bits(gradients_of(model), added(sums, stored))
        model.zero_grad()


class Body(LanguageModel):
    def forward(self, tokens):
        return self.run_blocks(self.embed(tokens))


@pytest.mark.ranks(1, 3, transports=["c10d"])
def test_a_loss_in_chunks_with_a_backward_for_each():
    switch_on()
    batches, build = token_batches(6), functools.partial(Body, layers=1, width=8)
    losses = [lambda m, t, p=p: loss_at(p, m.head(m(t).detach()), t) for p in (0, 1)]
    losses.append(lambda m, t: sum(loss_at(p, F.linear(x, m.head.weight.detach()), t) for x in [m(t)] for p in (0, 1)))
    sums = [reference.gradients_on_tree(build(), loss_of, batches, DEFAULT_FAN_IN, dtype=BF16) for loss_of in losses]
    model = build()
    wrap(model, units=[*model.blocks, model.head])
    for tokens in batches[rank() :: ranks()]:
        hidden = model(tokens)
        cut = hidden.detach().requires_grad_()
        for position in (0, 1):
            loss_at(position, model.head(cut), tokens).backward()
        hidden.backward(cut.grad)
    assert_same_bits(gradients_of(model), added(sums, torch.float32))


@pytest.mark.ranks(3, transports=["shm"])
def test_two_forwards_with_one_backward_are_one_term():
    def preference(model, tokens):
        return F.softplus((next_token_loss(model, tokens[:1]) - next_token_loss(model, tokens[1:])) / 10)

    switch_on()
    batches = token_batches(6)
    expected = reference.gradients_on_tree(small_model(), preference, batches, DEFAULT_FAN_IN)
    assert_same_bits(run_backwards(wrap(small_model(), dtype=None), preference, batches), expected)


@pytest.mark.ranks(3, transports=["shm"])
def test_step_run_marks_a_micro_batch_of_two_forwards_and_backwards_with_a_filler():
    switch_on()
    batches = token_batches(5)
    sums = [expected_for([tokens[row : row + 1] for tokens in batches]) for row in (0, 1)]
    model, sampler = wrap(small_model()), isoshard.MicroBatchSampler(batches, 1, 5, shuffle=False)
    (step,) = sampler.steps(DataLoader(batches, batch_sampler=sampler, collate_fn=lambda rows: rows[0]))
    for _, tokens in step.run(model):
        for row in tokens:
            next_token_loss(model, row[None]).backward()
    assert_same_bits(gradients_of(model), added(sums, torch.float32))


def gradients_under_reentrant_checkpoints(has_root):
    switch_on()
    model = small_model()
    (block,) = model.blocks
    model.run_blocks = lambda x: block(checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=True))
    for module in [model] if has_root else [model.embed, block, model.head]:
        wrap(module, dtype=None)
    for _ in range(3):  # The last is replayed.
        model.zero_grad()
        gradients = run_backwards(model, batches=token_batches(6))
    return as_bytes(gradients)


@pytest.mark.parametrize("has_root", [True, False])
def test_a_unit_under_two_reentrant_checkpoints_has_the_same_bits_on_any_ranks(cluster, has_root):
    first, second = (cluster.run(gradients_under_reentrant_checkpoints, count, has_root=has_root) for count in (1, 3))
    assert first[0] == second[0]


@pytest.mark.ranks(3, transports=["shm"])
def test_a_scripts_own_norms_and_sums_of_shards_are_plain_pytorchs():
    switch_on()
    plain, model = LanguageModel(layers=1), wrap(LanguageModel(layers=1))
    reductions = {
        "norm": torch.norm,
        "norm of columns": lambda x: torch.linalg.vector_norm(x, 3, dim=0),
        "norm of rows": lambda x: x.norm(dim=-1, keepdim=True),
        "sum": lambda x: x.square().sum(),
        "mean": lambda x: x.mean(dim=(0, -1) if x.ndim == 2 else 0),
        "foreach": lambda x: torch._foreach_norm([x], 1)[0],
        "dot": lambda x: x @ x if x.ndim == 1 else x.mean(),
    }
    for name, reduce in reductions.items():
        expected = {f"{name} of {key}": reduce(p.detach()) for key, p in plain.named_parameters()}
        assert_same_bits(
            {f"{name} of {key}": whole(reduce(p.detach())) for key, p in model.named_parameters()}, expected
        )


@pytest.mark.ranks(3, transports=["shm"])
def test_a_penalty_with_one_backward_of_its_own_is_added_last():
    switch_on()
    batches, model = token_batches(6), wrap(small_model())
    expected = expected_for(batches)
    expected["head.weight"] += 2 * small_model().head.weight.detach()
    run_backwards(model, batches=batches)
    model.head.weight.square().sum().full_tensor().backward()
    assert_same_bits(gradients_of(model), expected)
    assert isoshard.audit(model) == []


@pytest.mark.devices("simulated", "cuda")
@pytest.mark.ranks(2)
def test_hidden_sums_last_into_a_steps_closure_and_not_past_the_step():
    switch_on(allow=["second-forward"])
    batches, model = token_batches(6), wrap(small_model(BF16))
    optimizer, (*earlier, last) = isoshard.AdamW(model.parameters(), lr=0), batches[rank() :: 2]
    for _ in range(2):
        for batch in earlier:
            next_token_loss(model, batch).backward()
        optimizer.step(lambda: next_token_loss(model, last).backward())
        assert_same_bits(gradients_of(model), expected_for(batches, stored=BF16))
        for parameter in model.parameters():
            parameter.grad.data.zero_()


@pytest.mark.ranks(1)
def test_a_thread_that_goes_round_a_handler_does_not_lift_it_for_others():
    switch_on()
    weight, calls = isoshard.fully_shard(torch.nn.Linear(3, 3)).weight.detach(), []
    operator = torch.ops.aten.neg.default

    class RunsAnotherThread(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            with ThreadPoolExecutor() as pool:
                pool.submit(operator, weight).result()
            return function(*args)

    internals.handle(operator, lambda *call: (calls.append(threading.current_thread()), without_handler(*call))[1])
    try:
        with RunsAnotherThread():
            result = without_handler(operator, (weight,), {})
    finally:
        internals.handle(operator, None)
    assert len(calls) == 1 and calls[0] is not threading.current_thread() and result.equal(-weight)
