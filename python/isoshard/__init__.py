"""Sharded data-parallel training whose gradients do not depend on the strategy or the number of ranks."""

# isort: off
from . import _build_check  # noqa: F401  (must come before the extension is loaded)

# isort: on
from ._controls import Stats, set_embedding_accumulation, set_gradient_reduce_sum, stats
from ._modules import FSDPModule, ReplicatedModule, register_fsdp_forward_method
from ._policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from ._wrap import fully_shard, replicate

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "ReplicatedModule",
    "Stats",
    "fully_shard",
    "register_fsdp_forward_method",
    "replicate",
    "set_embedding_accumulation",
    "set_gradient_reduce_sum",
    "stats",
]
