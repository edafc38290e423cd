"""`DistributedDataParallel` under the switch. Expected values come from one plain model."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

from checks import assert_close, assert_same_bits, rank, ranks, switch_on, weights_of

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]
on_two_ranks = pytest.mark.ranks(2, transports=["auto"])


def network(offset=0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    model.register_buffer("table", torch.randn(3))
    for tensor in model.state_dict().values():
        tensor += offset
    return model


def steps():
    return torch.randn(2, 4, 5, 4, generator=torch.Generator().manual_seed(1))


def loss_of(model, rows):
    return (model(rows) - rows).square().mean()


def plain_result():
    """Four gradients are added from the left, under any of our trees."""
    model = network()
    for micro_batches in steps():
        for rows in micro_batches:
            (loss_of(model, rows) / 4).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(parameter.grad, alpha=-0.1).grad = None
    return weights_of(model)


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for micro_batches in steps():
        *first, last = mine = micro_batches[rank() :: ranks()]
        with model.no_sync():
            for rows in first:
                (loss_of(model, rows) / len(mine)).backward()
        (loss_of(model, last) / len(mine)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def expected():
    return plain_result()


@pytest.mark.ranks(1, 2, 4, transports=["auto"])
def test_ddp_gives_the_bits_of_one_plain_process_and_keeps_its_names(expected):
    switch_on()
    model = DistributedDataParallel(inner := network(offset=rank()))
    train(model)
    assert_same_bits(weights_of(inner), expected)
    assert type(model) is DistributedDataParallel and model.module is inner and model.require_backward_grad_sync
    assert list(model.state_dict()) == [f"module.{name}" for name in network().state_dict()]


class Subclass(DistributedDataParallel):
    def __init__(self, module):
        super().__init__(module, find_unused_parameters=True)

    def forward(self, rows):
        return super().forward(input=rows)


def with_late_parameters(module):
    late = list(module.named_parameters())[:2]
    return DistributedDataParallel(module, delay_all_reduce_named_params=late, param_to_hook_all_reduce=late[0][1])


def with_python_reducer(module):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"), torch._inductor.config.patch():
        return DistributedDataParallel(module)


def with_default_hook(module):
    (model := DistributedDataParallel(module)).register_comm_hook(None, default_hooks.allreduce_hook)
    return model


def with_a_block_wrapped(module):
    DistributedDataParallel(module[0])
    return DistributedDataParallel(module)


def compiled(module, **options):
    return torch.compile(module, backend="eager", **options)


TUNING = {"bucket_cap_mb": 1, "gradient_as_bucket_view": True, "static_graph": True, "init_sync": False}
WAYS = {
    "subclass": Subclass,
    "tuned": lambda module: DistributedDataParallel(module, **TUNING),
    "late parameters": with_late_parameters,
    "python reducer": with_python_reducer,
    "default hook": with_default_hook,
    "group": lambda module: DistributedDataParallel(module, process_group=dist.new_group()),
    "mesh": lambda module: DistributedDataParallel(module, device_mesh=init_device_mesh("cpu", (ranks(),))),
    "again": lambda module: DistributedDataParallel(DistributedDataParallel(module).module),
    "nested": lambda module: DistributedDataParallel(DistributedDataParallel(module)),
    "block first": with_a_block_wrapped,
    "copied": lambda module: copy.deepcopy(DistributedDataParallel(module)),
    "pickled": lambda module: pickle.loads(pickle.dumps(DistributedDataParallel(module))),
    "compiled inside": lambda module: DistributedDataParallel(compiled(module, fullgraph=True)),
    "compiled in place": lambda module: DistributedDataParallel(
        module.compile(backend="eager", fullgraph=True) or module
    ),
    "compiled outside": lambda module: compiled(DistributedDataParallel(module)),
}


@on_two_ranks
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_make_one_gives_those_bits(way, expected):
    switch_on()
    train(model := WAYS[way](network(offset=rank())))
    assert_same_bits({name.replace("module.", ""): value for name, value in weights_of(model).items()}, expected)


@on_two_ranks
def test_a_loop_may_set_require_backward_grad_sync_itself(expected):
    switch_on()
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for micro_batches in steps():
        for count, rows in enumerate(micro_batches[rank() :: 2], 1):
            model.require_backward_grad_sync = count == 2
            (loss_of(model, rows) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_bits(weights_of(model.module), expected)


@on_two_ranks
def test_a_part_of_a_wrapped_model_can_be_wrapped_and_trained_alone():
    switch_on()
    plain, part = network()[2], DistributedDataParallel(DistributedDataParallel(network()).module[2])
    for each in range(2):
        (plain(torch.full((6,), float(each))).sum() / 2).backward()
    part(torch.full((6,), float(rank()))).sum().backward()
    assert torch.equal(part.module.weight.grad, plain.weight.grad)


@on_two_ranks
@pytest.mark.parametrize("broadcasts", [True, False])
def test_buffers_start_from_rank_0_and_follow_it_if_asked_and_ignored_ones_do_neither(broadcasts):
    switch_on()
    (inner := network(offset=rank())).register_buffer("own", torch.tensor(rank()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["own"])
    model = DistributedDataParallel(inner, broadcast_buffers=broadcasts)
    assert torch.equal(inner.table, network().table)
    inner.table.fill_(rank())
    model(torch.ones(4)).sum().backward()
    assert inner.table[0] == (0 if broadcasts else rank()) and inner.own == rank()


@on_two_ranks
def test_join_and_a_zero_optimizer_give_those_bits_on_even_inputs(expected):
    switch_on()
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with Join([model, optimizer]):
        train(model, optimizer)
    assert_same_bits(weights_of(model.module), expected)


@pytest.mark.ranks(2)
def test_uneven_inputs_under_join_stop_every_rank_before_the_update():
    switch_on()
    model = DistributedDataParallel(network())
    optimizer, taken = torch.optim.SGD(model.parameters(), lr=0.1), 0
    with pytest.raises(RuntimeError, match=r"isoshard: .*DDP's join.*DistributedSampler"), model.join():
        for rows in steps()[: 1 + rank(), rank()]:
            loss_of(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
            taken += 1
    assert taken == 1


@pytest.mark.ranks(4, transports=["auto"])
def test_a_tensor_parallel_model_learns_what_a_plain_one_does(expected):
    switch_on()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    inner = parallelize_module(network(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model = DistributedDataParallel(inner, device_mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for micro_batches in steps():
        for rows in micro_batches[mesh["dp"].get_local_rank() :: 2]:
            (loss_of(model, rows) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(weights_of(inner), expected, 1e-5)


@on_two_ranks
def test_what_cannot_be_exact_is_refused_with_a_fix():
    switch_on()
    model = DistributedDataParallel(network())
    refusals = {
        "Remove register_comm_hook": lambda: model.register_comm_hook(None, default_hooks.fp16_compress_hook),
        "takes no hook": lambda: model._register_buffer_comm_hook(None, print),
        "overlap_with_ddp": lambda: model._register_fused_optim(torch.optim.SGD, lr=0.1),
        "Remove the call": lambda: model._update_process_group(model.process_group),
        "torch.autocast": lambda: DistributedDataParallel(network(), mixed_precision=_MixedPrecision()),
        "another process group": lambda: DistributedDataParallel(model.module, process_group=dist.new_group()),
        "fully_shard": lambda: FullyShardedDataParallel(network()),
    }
    for fix, call in refusals.items():
        with pytest.raises(RuntimeError, match=f"isoshard: .*{fix}"):
            call()
    with pytest.raises(ValueError, match="device_ids"):
        DistributedDataParallel(network(), device_ids=[0])
