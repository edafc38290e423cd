"""A process group whose transfers finish as late as they may, as a GPU's can: only when they are waited for."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import isoshard
import reference
from checks import STRATEGIES, assert_same_bits, rank, ranks, wrap
from models import LanguageModel, next_token_loss, token_batches


class LateWork(dist.Work):
    waits = 0

    def __init__(self, start, output, source):
        super().__init__()
        self.output, self.source = output, source
        self.result, self.sent = torch.empty_like(output), source.clone()
        self.work = start(self.result, self.sent)
        output.fill_(255)  # NaN in every floating dtype.

    def wait(self, timeout=None):
        self.work.wait()
        assert torch.equal(self.source, self.sent), "a buffer changed while it was being sent"
        self.output.copy_(self.result)
        LateWork.waits += 1
        return True


class LateGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self.gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def alltoall_base(self, output, source, output_sizes, source_sizes, options):
        def start(result, sent):
            return self.gloo.alltoall_base(result, sent, output_sizes, source_sizes, options)

        return LateWork(start, output, source)

    all_to_all_single = alltoall_base


def use_late_groups(folder):
    place = {"store": dist.FileStore(str(folder / "store"), ranks()), "rank": rank(), "world_size": ranks()}
    dist.barrier()
    dist.destroy_process_group()
    dist.Backend.register_backend("late", LateGroup, devices=["cpu"])
    dist.init_process_group("late", **place)


@pytest.mark.devices("cpu")
@pytest.mark.ranks(4, transports=["c10d"])
@pytest.mark.parametrize("strategy", [*STRATEGIES, "hsdp"])
def test_no_buffer_is_read_or_reused_before_its_transfer_is_waited_for(strategy, tmp_path):
    use_late_groups(tmp_path)
    model, waits = LanguageModel(layers=10, width=4), LateWork.waits
    expected = reference.gradients(model, next_token_loss, token_batches(8))
    if strategy == "hsdp":
        isoshard.set_gradient_reduce_sum(isoshard.auto_shard(model, mesh=init_device_mesh("cpu", (2, 2))))
    else:
        wrap(model, strategy, dtype=None)
    for batch in token_batches(8)[rank() :: ranks()]:
        next_token_loss(model, batch).backward()
    for name, parameter in model.named_parameters():
        rows = expected[name] if strategy == "replicate" else own_rows(expected[name], 2 if strategy == "hsdp" else 4)
        assert_same_bits({name: getattr(parameter.grad, "to_local", parameter.grad.detach)()}, {name: rows})
    assert LateWork.waits > waits + 20


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["c10d"])
@pytest.mark.parametrize("waiter", ["the handle", "the forward"])
def test_an_asynchronous_unshard_returns_before_its_transfer_is_waited_for(waiter, tmp_path):
    use_late_groups(tmp_path)
    plain, model, tokens = LanguageModel(), wrap(LanguageModel(), dtype=None), token_batches(1)[0]
    for _ in range(4):
        waits, transfers = LateWork.waits, isoshard.stats(model).transfers
        handle = model.unshard(async_op=True)
        assert (LateWork.waits, isoshard.stats(model).transfers) == (waits, transfers + 1)
        if waiter == "the handle":
            handle.wait()
            assert torch.equal(model.head.weight, plain.head.weight)
        assert torch.equal(model(tokens), plain(tokens))
        handle.wait()
        assert isoshard.stats(model).gathered_bytes == 0


@pytest.mark.devices("cpu")
@pytest.mark.ranks(2, transports=["c10d"])
@pytest.mark.parametrize("waiter", ["the handle", "the optimizer", "zero_grad"])
@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_an_asynchronous_finalization_runs_beside_a_forward(waiter, shape, tmp_path):
    use_late_groups(tmp_path)
    model = isoshard.auto_shard(LanguageModel(), mesh=init_device_mesh("cpu", shape))
    expected = reference.gradients(LanguageModel(), next_token_loss, token_batches(2), 2, divisor=2)
    for _ in range(3):
        model.set_requires_gradient_sync(False)
        next_token_loss(model, token_batches(2)[rank()]).backward()
        model.set_requires_gradient_sync(True)
        handle = model.finalize_backward(async_op=True)
        with torch.no_grad():
            model(token_batches(1)[0])
        model.reshard()
        assert all(parameter.grad is None for parameter in model.parameters())
        if waiter != "zero_grad":
            handle.wait() if waiter == "the handle" else torch.optim.SGD(model.parameters(), 0).step()
            rows = {name: own_rows(whole, shape[-1]) for name, whole in expected.items()}
            assert_same_bits({name: parameter.grad.to_local() for name, parameter in model.named_parameters()}, rows)
        model.zero_grad()
        handle.wait()


def own_rows(whole, shards):
    return (*whole.chunk(shards), *[whole[:0]] * shards)[rank() % shards]
