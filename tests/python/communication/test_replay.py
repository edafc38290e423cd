"""A step that repeats is replayed in two rounds, and whatever then goes another way is still right, or an error."""

import copy
import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, device, gradients_of, rank, ranks, run_backwards, wrap
from models import LanguageModel, Perceptron, feature_batches, next_token_loss, square_loss, token_batches

every_layout = pytest.mark.parametrize("strategy", [*STRATEGIES, "hsdp"])
WARM_UP = 4


def wrap_as_if_large(model, strategy, dtype=None):
    """Each block is a bucket of its own."""
    os.environ["ISOSHARD_SHRINK"] = "1000000"
    if strategy != "hsdp":
        return wrap(model, strategy, dtype)
    mesh = init_device_mesh(device(), (2, ranks() // 2))
    for module in [*model.blocks, model]:
        isoshard.fully_shard(module, mesh=mesh, mp_policy=isoshard.MixedPrecisionPolicy(dtype))
    isoshard.set_gradient_reduce_sum(model)
    return model


def cost_of(model, step, warm_up=WARM_UP):
    """Its rounds and transfers, once it is steady."""
    for _ in range(warm_up):
        step()
    before = isoshard.stats(model)
    step()
    after = isoshard.stats(model)
    return after.rounds - before.rounds, after.transfers - before.transfers


def checked_step(model, plain, loss_of, batches, **options):
    def step():
        model.zero_grad()
        assert_same_bits(run_backwards(model, loss_of, batches), expected)

    expected = reference.gradients(plain, loss_of, batches, **options)
    return step


def with_checkpoints(model, reentrant):
    def run_blocks(x):
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    if reentrant is not None:
        model.run_blocks = run_blocks
    return model


@pytest.mark.ranks(4)
@every_layout
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.sampled(3)
def test_the_third_step_holds_two_rounds_at_any_depth(strategy, reentrant):
    for layers in (2, 7):
        model = wrap_as_if_large(with_checkpoints(LanguageModel(layers, 8), reentrant), strategy, torch.bfloat16)
        step = checked_step(model, LanguageModel(layers, 8), next_token_loss, token_batches(4), dtype=torch.bfloat16)
        assert 0 < cost_of(model, step, warm_up=2)[0] <= 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("defers", [False, True])
def test_accumulating_and_clipping_add_one_round_and_waste_no_transfer(strategy, defers):
    def step():
        for index, batch in enumerate(feature_batches(3)):
            loss = square_loss(model, batch)
            model.set_requires_gradient_sync(not defers or index == 2)
            loss.backward()
        optimizer.step(max_norm=1.0)
        optimizer.zero_grad()

    model = wrap_as_if_large(Perceptron(layers=5), strategy)
    optimizer = isoshard.AdamW(model.parameters())
    rounds, transfers = cost_of(model, step)
    gathers, exchanges = {"full": 2, "zero2": 1, "replicate": 0}[strategy] * 3, 1 if defers else 3
    # At this scale a replica's weights and biases each fill a bucket, which is exchanged and then gathered.
    assert rounds <= 2 * 3 + 1 and transfers == 5 * (gathers + exchanges * (4 if strategy == "replicate" else 1))


@pytest.mark.ranks(2)
def test_two_models_that_take_turns_are_both_replayed():
    def step():
        with torch.no_grad():
            assert torch.equal(teacher(batch), Perceptron(seed=1)(batch))
        train()

    teacher, student = (wrap_as_if_large(Perceptron(seed=seed), "full") for seed in (1, 0))
    batch, train = feature_batches(1)[0], checked_step(student, Perceptron(), square_loss, feature_batches(2))
    assert cost_of(student, step) == (3, 3 + 3 * 3)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["c10d"])
def test_batches_of_other_tokens_and_lengths_replay_though_only_touched_rows_travel():
    def step():
        batches = [torch.randint(5003, (draws.randint(9, 16),), generator=tokens) for _ in range(2)]
        checked_step(model, plain, square_loss, batches)()

    plain = nn.Sequential(nn.Embedding(5003, 6), Perceptron(layers=1))
    nn.init.normal_(plain[0].weight, generator=torch.Generator().manual_seed(0))
    model, draws, tokens = copy.deepcopy(plain), random.Random(0), torch.Generator().manual_seed(0)
    model.blocks = list(model)
    assert cost_of(wrap_as_if_large(model, "full"), step)[0] == 2
    assert isoshard.stats(model).exchange_bytes < plain[0].weight.nbytes / 10


class Withhold(torch.autograd.Function):
    """The graph reaches the parameter, and it may still get nothing."""

    @staticmethod
    def forward(ctx, x, gain, withholds):
        ctx.withholds = withholds
        return x + gain

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None if ctx.withholds else gradient.sum(0), None


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.shift, self.rare = nn.Linear(6, 6), nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))

    def forward(self, x, path):
        x = Withhold.apply(self.linear(x), self.shift, path == "a function withholds").tanh()
        return x if "unused" in path else x * self.rare


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Choosy() for _ in range(4))

    def forward(self, x, path, is_nested):
        outputs = [x.clone().requires_grad_()]
        for block in self.blocks:
            inputs = outputs[-1], path
            outputs.append(checkpoint(block, *inputs, use_reentrant=True) if is_nested else block(*inputs))
        return outputs[2 if path == "an early exit" else -1]


def forked_loss(model, batch):
    return model(*batch).square().sum()


PATHS = [("unused", False), ("unused, and hidden", True), ("a function withholds", False), ("an early exit", False)]


@pytest.mark.ranks(4)
@every_layout
@pytest.mark.parametrize("who", ["one rank", "every rank"])
@pytest.mark.sampled(2)
def test_another_path_in_a_steady_backward_gives_the_plain_bits(strategy, who):
    for path, is_nested in PATHS:
        model, inputs = wrap_as_if_large(Forked(), strategy), feature_batches(ranks())
        usual = checked_step(model, Forked(), forked_loss, [(x, "", is_nested) for x in inputs])
        assert cost_of(model, usual, warm_up=2)[0] <= 2
        batches = [(x, path if who == "every rank" or k == 1 else "", is_nested) for k, x in enumerate(inputs)]
        for step in (checked_step(model, Forked(), forked_loss, batches), usual) * 2:
            step()


@pytest.mark.ranks(3)
def test_ranks_that_always_take_different_paths_replay_too():
    model, paths = wrap_as_if_large(Forked(), "full"), ["", "an early exit", "unused"]
    batches = [(x, path, False) for x, path in zip(feature_batches(3), paths, strict=True)]
    assert cost_of(model, checked_step(model, Forked(), forked_loss, batches))[0] == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_penalty_that_one_rank_adds_late_is_counted(when):
    def loss_of(model, batch):
        x, is_penalised = batch
        early = model.blocks[2][0].weight.square().sum() if is_penalised and when == "before" else 0
        loss = square_loss(model, x) + early
        return loss + (model.blocks[2][0].weight.square().sum() if is_penalised and when == "after" else 0)

    model = wrap_as_if_large(Perceptron(), "replicate")
    cost_of(model, checked_step(model, Perceptron(), loss_of, [(x, False) for x in feature_batches(2)]))
    checked_step(model, Perceptron(), loss_of, list(zip(feature_batches(2), [False, True], strict=True)))()


def in_order(model, order):
    model.run_blocks = lambda x: nn.Sequential(*(model.blocks[index] for index in order))(x)


@pytest.mark.ranks(2)
def test_layers_that_all_ranks_drop_alike_give_the_plain_bits():
    def loss_of(model, batch):
        in_order(model, batch[1])
        return next_token_loss(model, batch[0])

    model, draws = wrap_as_if_large(LanguageModel(4, 8), "full"), random.Random(0)
    for _ in range(6):
        order = draws.sample(range(4), draws.randint(1, 4))
        step = checked_step(model, LanguageModel(4, 8), loss_of, [(tokens, order) for tokens in token_batches(2)])
        for _ in range(draws.randint(1, 6)):
            step()


DISAGREEMENTS = {
    "a skip": (lambda model: in_order(model, [0, 2]), r"Rank 0 is gathering unit 'blocks\.1'.*rank 1 .* 'blocks\.2'"),
    "an early end": (
        lambda model: in_order(model, [0, 1]),
        r"Rank 0 is gathering unit 'blocks\.2'.*rank 1 is at the end",
    ),
    "one more": (lambda model: in_order(model, [0, 1, 2, 0]), r"Rank 0 is at the end.*rank 1 .* unit 'blocks\.0'"),
    "freezing": (
        lambda model: model.blocks[2].up.requires_grad_(False),
        r"unit 'blocks\.2', 'up\.weight' has requires",
    ),
    "clipping": (
        lambda model: isoshard.clip_grad_norm_(model.parameters(), 1),
        r"'LanguageModel'.*rank 1 is in clipping",
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_a_late_disagreement_is_an_error_on_every_rank_before_the_forward_returns(name):
    change, message = DISAGREEMENTS[name]
    model = wrap_as_if_large(LanguageModel(3, 8), "full")
    step = checked_step(model, LanguageModel(3, 8), next_token_loss, token_batches(3))
    assert cost_of(model, step)[0] == 2
    with pytest.raises(RuntimeError, match=message):
        if rank() == 1:
            change(model)
        model(token_batches(1)[0])
    vars(model).pop("run_blocks", None)
    model.requires_grad_(True)
    assert cost_of(model, step)[0] == 2


def fail_once(layer, phase):
    def fail(*_):
        raise ArithmeticError

    def hook(module, inputs, output):
        handle.remove()
        fail() if phase == "forward" else output.register_hook(fail)

    handle = layer.register_forward_hook(hook)


@pytest.mark.ranks(4)
@every_layout
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_steady_step_that_fails_on_every_rank_can_be_repeated(strategy, phase):
    model = wrap_as_if_large(Perceptron(layers=5), strategy)
    step = checked_step(model, Perceptron(layers=5), square_loss, feature_batches(4))
    cost_of(model, step)
    fail_once(model.blocks[2][0], phase)
    with pytest.raises(ArithmeticError):
        step()
    assert cost_of(model, step)[0] <= 2


@pytest.mark.devices("cpu")
@pytest.mark.ranks(4)
@every_layout
def test_a_steady_backward_that_fails_on_one_rank_is_an_error_on_all_and_the_job_goes_on(strategy):
    model, batch = wrap_as_if_large(Perceptron(layers=5), strategy), feature_batches(4)[rank()]
    step = checked_step(model, Perceptron(layers=5), square_loss, feature_batches(4))
    for _ in range(2):
        cost_of(model, step)
        model.zero_grad()
        if rank() == 2:
            fail_once(model.blocks[2][0], "backward")
            with pytest.raises(ArithmeticError):
                square_loss(model, batch).backward()
        with pytest.raises(RuntimeError, match="Rank 2 .* failed on some ranks only"):
            square_loss(model, batch).backward()
        step()


@pytest.mark.devices("cpu")
@pytest.mark.ranks(3)
def test_a_slow_rank_is_not_taken_for_one_that_failed():
    def delay(module, inputs, output):
        output.register_hook(lambda _: time.sleep(1))

    model = wrap_as_if_large(Perceptron(layers=5), "full")
    step = checked_step(model, Perceptron(layers=5), square_loss, feature_batches(3))
    cost_of(model, step)
    handles = [model.blocks[index][0].register_forward_hook(delay) for index in (2, 3) if rank() == index - 2]
    fail_once(model.blocks[1][0], "backward")
    with pytest.raises(ArithmeticError):
        step()
    for handle in handles:
        handle.remove()
    step()


@pytest.mark.ranks(2)
def test_a_save_and_an_evaluation_between_steady_steps_disturb_nothing(tmp_path):
    model, batch = wrap_as_if_large(Perceptron(), "full"), feature_batches(1)[0]
    step = checked_step(model, Perceptron(), square_loss, feature_batches(2))
    for _ in range(3):
        cost_of(model, step)
        isoshard.save(tmp_path, model)
        with torch.no_grad():
            assert all(torch.equal(model(batch), Perceptron()(batch)) for _ in range(3))
        dist.barrier()
    assert cost_of(model, step, warm_up=10)[0] == 2


@pytest.mark.ranks(2)
def test_a_root_that_was_gathered_early_costs_one_more_round():
    def step():
        model.unshard()
        train()

    model = wrap_as_if_large(LanguageModel(6, 8), "full")
    train = checked_step(model, LanguageModel(6, 8), next_token_loss, token_batches(2))
    assert cost_of(model, step)[0] == 3


@pytest.mark.ranks(2)
def test_a_forward_that_ranks_disagreed_on_leaves_an_earlier_one_its_weights():
    model, batches = wrap_as_if_large(LanguageModel(6, 8), "zero2"), token_batches(2)
    cost_of(model, checked_step(model, LanguageModel(6, 8), next_token_loss, batches))
    model.zero_grad()
    loss = next_token_loss(model, batches[rank()])
    if rank() == 1:
        in_order(model, [0, 5])
    with pytest.raises(RuntimeError, match="out of step"):
        model(batches[0])
    loss.backward()
    assert_same_bits(gradients_of(model), reference.gradients(LanguageModel(6, 8), next_token_loss, batches))
