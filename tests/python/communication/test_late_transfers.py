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


@pytest.mark.devices("cpu")
@pytest.mark.ranks(4, transports=["c10d"])
@pytest.mark.parametrize("strategy", [*STRATEGIES, "hsdp"])
def test_no_buffer_is_read_or_reused_before_its_transfer_is_waited_for(strategy, tmp_path):
    place = {"store": dist.FileStore(str(tmp_path / "store"), ranks()), "rank": rank(), "world_size": ranks()}
    dist.barrier()
    dist.destroy_process_group()
    dist.Backend.register_backend("late", LateGroup, devices=["cpu"])
    dist.init_process_group("late", **place)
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


def own_rows(whole, shards):
    return (*whole.chunk(shards), *[whole[:0]] * shards)[rank() % shards]
