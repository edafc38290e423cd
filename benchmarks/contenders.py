"""One training step in each way that is measured. All use stock fused AdamW unless their name says otherwise."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

import isoshard
from devices import SIMULATED
from workloads import Workload

FLOOR, OURS, OURS_ADAMW, OURS_GLOO = "floor", "isoshard", "isoshard, its AdamW", "isoshard on Gloo"
FSDP2, FSDP2_KEPT, DDP = "FSDP2", "FSDP2, no reshard", "DDP"
DEEPSPEED = {"DeepSpeed ZeRO-2": 2, "DeepSpeed ZeRO-3": 3}
CONTENDERS = [FLOOR, OURS, OURS_ADAMW, OURS_GLOO, FSDP2, FSDP2_KEPT, DDP]
if importlib.util.find_spec("deepspeed"):
    CONTENDERS += DEEPSPEED

_RATE = 1e-5


@dataclass(frozen=True)
class Contender:
    model: nn.Module
    optimizer: Any
    step: Callable[[], Tensor]  # It gives the loss.


def make(name: str, workload: Workload, dtype: torch.dtype, max_norm: float | None = None) -> Contender:
    model, blocks = workload.build()
    if name in DEEPSPEED:
        return _with_deepspeed(model, workload, dtype, DEEPSPEED[name])
    shares, device = [], torch.get_default_device().type
    if name == FLOOR:
        for parameter in model.parameters():
            shares.append(torch.zeros(-(-parameter.numel() // dist.get_world_size()), requires_grad=True))
            shares[-1].grad = torch.ones_like(shares[-1])
        model.to(dtype)
    elif name == DDP:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    else:
        os.environ["ISOSHARD_TRANSPORT"] = "c10d" if name == OURS_GLOO else "auto"
        library = fsdp if name in (FSDP2, FSDP2_KEPT) else isoshard
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        policy = library.MixedPrecisionPolicy(dtype, torch.float32)
        for block in blocks:
            library.fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=name != FSDP2_KEPT)
        library.fully_shard(model, mesh=mesh, mp_policy=policy)
    # The simulator would run the CPU's fused kernel, which the switch refuses.
    is_fused = device != SIMULATED or not torch.are_deterministic_algorithms_enabled()
    optimizer: Any = (isoshard.AdamW if name == OURS_ADAMW else torch.optim.AdamW)(
        shares or model.parameters(), _RATE, fused=is_fused
    )

    def step() -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=name == DDP and dtype == torch.bfloat16):
            loss = workload.loss(model)
        loss.backward()
        if max_norm is not None and name != OURS_ADAMW:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step(max_norm=max_norm) if name == OURS_ADAMW else optimizer.step()
        model.zero_grad()
        torch.get_device_module(device).synchronize()
        return loss.detach()

    return Contender(model, optimizer, step)


def _with_deepspeed(model: nn.Module, workload: Workload, dtype: torch.dtype, stage: int) -> Contender:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    engine = importlib.import_module("deepspeed").initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> Tensor:
        engine.backward(loss := workload.loss(engine))
        engine.step()
        return loss.detach()

    return Contender(engine, optimizer, step)
