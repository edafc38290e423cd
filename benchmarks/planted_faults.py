"""Runs one model on two ranks, healthily and with each fault, and dumps the gradients of every run."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import isoshard
from architectures import Architecture, loss_of

# These agree but for rounding.
HEALTHY = ("fp64", "ddp", "fsdp2", "isoshard")
# Each faulty run is compared with "ddp", and this is the right answer.
CAUSES = {
    "narrow-embedding": "low_precision_accumulation",
    "sum": "constant_factor",
    "three-steps": "constant_factor",
    "loss-scale": "constant_factor",
    "all-zero": "all_zero",
    "one-zero": "all_zero",
    "nan": "non_finite",
    "infinity": "non_finite",
    "lost-shard": "missing_shard",
    "swapped-shards": "misplaced_shard",
    "frozen": "missing_parameter",
    "extra": "extra_parameter",
    "reshaped": "reshaped",
    "other-weights": "different_weights",
    "other-data": "unexplained",
}


@dataclass(frozen=True)
class Case:
    architecture: Architecture
    depth: int
    dtype: torch.dtype
    seed: int
    folder: Path

    def dump_all(self) -> dict[str, str]:
        """Returns the parameter that each fault was planted in, for those that have one."""
        self._run("fp64", "ddp", torch.float64)
        self._run("ddp", "ddp")
        self._run("isoshard", "isoshard")
        self._run("sum", "fsdp2", prepare=isoshard.set_gradient_reduce_sum)
        self._run("three-steps", "fsdp2", backwards=3)
        self._run("loss-scale", "ddp", scale=0.5**3 if self.dtype == torch.float16 else 65536)
        self._run("other-weights", "fsdp2", weights=1)
        self._run("other-data", "fsdp2", data=1)
        if self.architecture.family != "convolutional":
            narrow = functools.partial(isoshard.set_embedding_accumulation, dtype=torch.bfloat16)
            self._run("narrow-embedding", "fsdp2", prepare=narrow)
        return self._tamper_with(self._run("fsdp2", "fsdp2"))

    def _run(
        self,
        name: str,
        wrapper: str,
        dtype: torch.dtype | None = None,
        prepare: Callable[[nn.Module], None] = lambda _: None,
        backwards: int = 1,
        scale: float = 1,
        weights: int = 0,
        data: int = 0,
    ) -> nn.Module:
        dtype = dtype or self.dtype
        model = _wrap(self.architecture.build(self.depth, self.seed + weights), wrapper, dtype)
        prepare(model)
        inputs, labels = self.architecture.batch(4 * self.seed + 2 * data + dist.get_rank())
        inputs = inputs.double() if dtype == torch.float64 and inputs.is_floating_point() else inputs
        autocasts = wrapper == "ddp" and dtype.itemsize == 2
        for _ in range(backwards):
            with torch.autocast("cpu", dtype if autocasts else None, enabled=autocasts):
                loss = loss_of(model, (inputs, labels))
            (loss * scale).backward()
        self._dump(model, name)
        return model

    def _dump(self, model: nn.Module, name: str) -> None:
        isoshard.dump_gradients(model, self.folder / f"{name}.safetensors")

    def _tamper_with(self, model: nn.Module) -> dict[str, str]:
        """Faults that strike the shards of a finished backward."""
        parameters = dict(model.named_parameters())
        gradients = {name: p.grad for name, p in parameters.items() if isinstance(p.grad, DTensor)}
        matrices = [name for name, p in parameters.items() if p.ndim > 1 and len(p) % 2 == 0 and name in gradients]
        faults: dict[str, Callable[[Tensor], object]] = {
            "one-zero": Tensor.zero_,
            "nan": lambda shard: shard.view(-1)[-1].fill_(torch.nan),
            "infinity": lambda shard: shard.view(-1)[0].fill_(torch.inf),
            "lost-shard": lambda shard: shard.mul_(dist.get_rank()),
            "swapped-shards": _swap_with_peer,
        }
        chooser = random.Random(self.seed)
        victims = {fault: chooser.choice(matrices) for fault in [*faults, "frozen", "reshaped"]}
        for fault, plant in faults.items():
            victim = parameters[victims[fault]]
            victim.grad = damaged = gradients[victims[fault]].detach().clone()
            assert isinstance(damaged, DTensor)
            plant(damaged.to_local())
            self._dump(model, fault)
            victim.grad = gradients[victims[fault]]

        def dump_with(fault: str, name: str, parameter: nn.Parameter) -> None:
            path, _, attribute = name.rpartition(".")
            holder = model.get_submodule(path)
            before = getattr(holder, attribute, None)
            setattr(holder, attribute, parameter)
            self._dump(model, fault)
            setattr(holder, attribute, before)

        dump_with("frozen", victims["frozen"], nn.Parameter(parameters[victims["frozen"]].detach(), False))
        flat = nn.Parameter(parameters[victims["reshaped"]].detach().full_tensor().flatten())  # type: ignore[attr-defined]
        flat.grad = gradients[victims["reshaped"]].full_tensor().flatten()
        dump_with("reshaped", victims["reshaped"], flat)
        extra = nn.Parameter(flat.detach().clone())
        extra.grad = flat.grad
        dump_with("extra", "adapter", extra)
        model.zero_grad(set_to_none=False)
        self._dump(model, "all-zero")
        return victims


def _swap_with_peer(shard: Tensor) -> None:
    both = [torch.empty_like(shard) for _ in range(2)]
    dist.all_gather(both, shard)
    shard.copy_(both[1 - dist.get_rank()])


def _wrap(model: nn.Module, wrapper: str, dtype: torch.dtype) -> nn.Module:
    if wrapper == "ddp":
        return DistributedDataParallel(model.double() if dtype == torch.float64 else model, find_unused_parameters=True)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            # Its buffers are not cast with its parameters.
            module.running_mean = module.running_var = None
    library = fsdp if wrapper == "fsdp2" else isoshard
    policy = library.MixedPrecisionPolicy(dtype, torch.float32)
    library.fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    if any(isinstance(module, nn.Embedding) for module in model.modules()):
        isoshard.set_embedding_accumulation(model, torch.float32)
    return model
