"""A load gives back what was saved: lists of models and optimizers, sharded extras, and buffers."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import isoshard
from checks import assert_same_bits, rank, run_backwards, weights_of, whole, wrap
from models import Perceptron, feature_batches, square_loss


def trained(model, *optimizers):
    run_backwards(model, square_loss, feature_batches(6))
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def state_of(models, optimizers):
    weights = [{name: w.tolist() for name, w in weights_of(model).items()} for model in models]
    moments = [
        [{key: whole(value).tolist() for key, value in sorted(o.state[p].items())} for p in o.param_groups[0]["params"]]
        for o in optimizers
    ]
    return weights, moments, [optimizer.param_groups[0]["lr"] for optimizer in optimizers]


def student_and_teacher(seed, overlap):
    student, teacher = wrap(Perceptron(seed=seed), dtype=None), wrap(Perceptron(seed=seed + 1), "replicate", None)
    matrices = [parameter for parameter in student.parameters() if parameter.ndim == 2]
    rest = [parameter for parameter in student.parameters() if overlap or parameter.ndim < 2]
    rate = 0.1 / (1 + seed)
    return [student, teacher], [
        torch.optim.SGD(matrices, rate, 0.9),
        isoshard.AdamW([*rest, *teacher.parameters()], rate),
    ]


def save_lists(folder, overlap):
    models, optimizers = student_and_teacher(0, overlap)
    run_backwards(models[1], square_loss, feature_batches(6))
    trained(models[0], *optimizers)
    isoshard.save(folder, models, optimizers)
    return state_of(models, optimizers)


def load_lists(folder, overlap):
    models, optimizers = student_and_teacher(5, overlap)
    with pytest.raises(RuntimeError, match="pass them all|Pass the list"):
        isoshard.load(folder, models, optimizers[0])
    isoshard.load(folder, models, optimizers)
    return state_of(models, optimizers)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.sampled(2)
def test_lists_of_models_and_optimizers_move_between_rank_counts(cluster, tmp_path, overlap):
    expected = cluster.run(save_lists, 2, folder=tmp_path, overlap=overlap)[0]
    assert cluster.run(load_lists, 3, folder=tmp_path, overlap=overlap) == [expected] * 3


def test_two_optimizers_load_from_stock_pytorchs_one_section(tmp_path):
    def build(seed):
        model = Perceptron(seed=seed)
        return model, [
            torch.optim.SGD(model.blocks[0].parameters(), 0.1, 0.9),
            torch.optim.AdamW(model.blocks[1:].parameters()),
        ]

    model, optimizers = build(0)
    trained(model, *optimizers)
    dcp.save(
        dict(zip(("model", "optim"), get_state_dict(model, optimizers), strict=True)),
        checkpoint_id=tmp_path,
        no_dist=True,
    )
    other, others = build(1)
    isoshard.load(tmp_path, other, others)
    assert state_of([other], others) == state_of([model], optimizers)


TABLE = torch.arange(35.0).view(5, 7)


def save_sharded_extra(folder):
    model = wrap(Perceptron(), dtype=None)
    # Ranks may fill a dictionary in different orders.
    average = {name: 2 * p.detach() for name, p in list(model.named_parameters())[:: 1 - 2 * rank()]}
    table = distribute_tensor(TABLE, model.blocks[0][0].weight.device_mesh, [Shard(1)])
    isoshard.save(folder, model, extra={"average": average, "other": [table, table, rank()]})


def load_sharded_extra(folder, strategy):
    model = wrap(Perceptron(seed=1), strategy, None)
    extra = isoshard.load(folder, model)
    for name, parameter in model.named_parameters():
        assert torch.equal(whole(extra["average"][name] - parameter), whole(parameter))
    first, second, number = extra["other"]
    assert torch.equal(whole(first), TABLE) and first is second and number == 0


@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_sharded_tensors_in_extra_come_back_cut_like_the_model(cluster, tmp_path, strategy):
    cluster.run(save_sharded_extra, 2, folder=tmp_path)
    cluster.run(load_sharded_extra, 3, folder=tmp_path, strategy=strategy)


@pytest.mark.ranks(2, transports=["shm"])
def test_what_a_checkpoint_cannot_hold_is_refused(tmp_path):
    model, mesh = wrap(Perceptron()), init_device_mesh("cpu", (2,))
    own = DTensor.from_local(torch.ones(2 + rank()), mesh, [Shard(0)], shape=torch.Size([5]), stride=(1,))
    for extra, words in [
        (DTensor.from_local(torch.ones(2), mesh, [Partial()]), "no rank has its values"),
        (own, "does not fit this rank's"),
        ({rank(): model.blocks[0][0].weight}, "other sharded tensors on some ranks"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            isoshard.save(tmp_path, model, extra=extra)
    experts = Perceptron(seed=rank())
    isoshard.fully_shard(experts, ignored_params=set(experts.blocks[1].parameters()))
    with pytest.raises(RuntimeError, match="different values under the one name 'blocks.1.0.weight'"):
        isoshard.save(tmp_path, experts)
    dist.barrier()
    assert not list(tmp_path.iterdir())


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "ours": isoshard.AdamW,
    "Adam": torch.optim.Adam,
    "Adam with L2": lambda parameters: torch.optim.Adam(parameters, weight_decay=0.1),
    "Adamax": torch.optim.Adamax,
    "RAdam": torch.optim.RAdam,
    "SGD": torch.optim.SGD,
}


@pytest.mark.parametrize(
    "saved, loading, fits",
    [
        ("AdamW", "ours", True),
        ("Adam", "ours", True),
        ("ours", "SGD", False),
        ("Adamax", "ours", False),
        ("ours", "Adamax", False),
        ("Adam with L2", "ours", False),
        ("AdamW", "Adam", False),
    ],
)
@pytest.mark.parametrize("saver", ["isoshard", "stock"])
def test_only_the_same_kind_of_optimizer_loads(tmp_path, saver, saved, loading, fits):
    model = Perceptron()
    trained(model, optimizer := OPTIMIZERS[saved](list(model.named_parameters())))
    if saver == "isoshard":
        isoshard.save(tmp_path, model, optimizer)
    else:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    named = list(model.named_parameters())[::-1]
    other = OPTIMIZERS[loading](named)
    if not fits:
        with pytest.raises(RuntimeError, match=f"so it was not a {type(other).__name__}"):
            isoshard.load(tmp_path, model, other)
        return
    isoshard.load(tmp_path, model, other)
    assert other.param_groups[0]["param_names"] == [name for name, _ in named]
    assert all(torch.equal(other.state[p]["exp_avg"], optimizer.state[p]["exp_avg"]) for _, p in named)


def test_optimizers_with_the_same_options_are_told_apart(tmp_path):
    model = Perceptron()
    isoshard.save(tmp_path, model, torch.optim.RAdam(model.parameters()))
    with pytest.raises(RuntimeError, match="is a torch.optim.RAdam, so it was not a Adamax"):
        isoshard.load(tmp_path, model, torch.optim.Adamax(model.parameters()))


class Rotary(nn.Linear):
    def __init__(self, base=2.0):
        super().__init__(2, 2)
        self.register_buffer("table", base ** torch.arange(4.0), persistent=False)


def emptied():
    with torch.device("meta"):
        model = nn.Sequential(Rotary())
    return wrap(model).to_empty(device="cpu")


def test_a_buffer_that_to_empty_left_is_restored_or_mentioned(tmp_path):
    isoshard.save(tmp_path / "ours", source := nn.Sequential(Rotary()))
    dcp.save({"model": source.state_dict()}, checkpoint_id=tmp_path / "stock", no_dist=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "isoshard")
        isoshard.load(tmp_path / "ours", model := emptied())
        isoshard.load(tmp_path / "ours", wrap(nn.Sequential(Rotary())))
    assert_same_bits(dict(model.named_buffers()), dict(source.named_buffers()))
    with pytest.warns(UserWarning, match="'0.table' still holds what to_empty left"):
        isoshard.load(tmp_path / "stock", emptied())
    (model := emptied())[0].table.copy_(Rotary(3.0).table)
    with pytest.warns(UserWarning, match="is left as it is"):
        isoshard.load(tmp_path / "ours", model)
    assert model[0].table.tolist() == [1, 3, 9, 27]
