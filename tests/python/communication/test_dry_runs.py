"""A job of any size can be tried in one process, on torch's fake back end or under `FakeTensorMode`."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import isoshard
from models import LanguageModel, next_token_loss, token_batches

pytestmark = pytest.mark.devices("cpu")


@pytest.mark.ranks(0)
@pytest.mark.parametrize("strategy", ["full", "hsdp", "replicate"])
@pytest.mark.parametrize("tensors", ["real", "fake"])
@pytest.mark.parametrize(("place", "size"), [(0, 8), (5, 6), (200, 256)])
def test_a_step_runs_and_gives_gradients_of_the_right_shapes(strategy, tensors, place, size):
    dist.init_process_group("fake", store=FakeStore(), rank=place, world_size=size)
    shards = {"full": size, "hsdp": size // 2, "replicate": 1}[strategy]
    mesh = init_device_mesh("cpu", (2, shards) if strategy == "hsdp" else (size,))
    with FakeTensorMode() if tensors == "fake" else contextlib.nullcontext():
        model = LanguageModel(tied=True)
        model.run_blocks = lambda x: checkpoint(model.blocks[1], model.blocks[0](x), use_reentrant=False)
        wrap = isoshard.replicate if strategy == "replicate" else isoshard.fully_shard
        for module in [*model.blocks, model]:
            wrap(module, mesh=mesh, mp_policy=isoshard.MixedPrecisionPolicy(torch.bfloat16))
        optimizer = isoshard.AdamW(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            before = isoshard.stats(model)
            next_token_loss(model, token_batches(1)[0]).backward()
            isoshard.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        after = isoshard.stats(model)
        if strategy != "replicate":
            model.blocks[0].unshard()
            assert (model.blocks[0].up.weight.shape, model.blocks[0].up.weight.dtype) == ((37, 22), torch.bfloat16)
            model.blocks[0].reshard()
    for name, parameter in model.named_parameters():
        if name.startswith("blocks.2"):
            assert parameter.grad is None
            continue
        local = parameter.grad if strategy == "replicate" else parameter.grad._local_tensor
        rows = (*torch.empty(parameter.shape).chunk(shards), *[torch.empty(0, *parameter.shape[1:])] * shards)
        assert (local.shape, local.dtype) == (rows[place % shards].shape, torch.float32)
        assert isinstance(local, FakeTensor) if tensors == "fake" else local.isfinite().all()
    if tensors == "real":
        assert after.exchange_bytes > before.exchange_bytes and after.rounds - before.rounds <= 3


@pytest.mark.ranks(0, 2, transports=["auto"])
def test_fake_tensors_need_no_fake_back_end():
    with FakeTensorMode():
        model = isoshard.auto_shard(LanguageModel())
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        next_token_loss(model, token_batches(1)[0]).backward()
        optimizer.step()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())
