"""Sharded data-parallel training whose gradients do not depend on the strategy or the number of ranks."""

__version__ = "0.2.0"

# ruff: noqa: E402
from _isoshard_command.builds import extension_folder as _extension_folder

__path__.append(_extension_folder())

from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, UnshardHandle

from ._checkpoints import Checkpoints, load, save
from ._switch.auditing import audit
from ._switch.findings import Finding
from ._switch.micro_batches import micro_batches
from ._switch.replacing import replace_fsdp2
from ._switch.reproducible import reproducible
from ._tools.ledger.recording import Ledger
from ._tools.parity.capture import dump_gradients
from ._tools.parity.comparing import compare
from ._tools.parity.measuring import Parity, assert_parity, parity
from ._tools.parity.report import Report, Verdict
from ._tools.parity.set_ups import SetUp
from ._tools.pretrained.loading import load_pretrained
from ._training.initializing import initialize
from ._training.losses import ExpertLosses, StepLoss, loss_weights
from ._training.muon import Muon
from ._training.optim import AdamW, clip_grad_norm_
from ._training.sampler import MicroBatchSampler, Step
from ._wrap.api.auto import auto_shard
from ._wrap.api.controls import set_embedding_accumulation, set_gradient_reduce_sum, set_reduction_tree
from ._wrap.api.full_parameters import full_parameters
from ._wrap.api.modules import FSDPModule, ReplicatedModule, register_fsdp_forward_method, share_comm_ctx
from ._wrap.api.statistics import Stats, stats
from ._wrap.api.wrap import fully_shard, replicate
from ._wrap.precision.policies import MixedPrecisionPolicy

__all__ = [
    "AdamW",
    "CPUOffloadPolicy",
    "Checkpoints",
    "ExpertLosses",
    "FSDPModule",
    "Finding",
    "Ledger",
    "MicroBatchSampler",
    "MixedPrecisionPolicy",
    "Muon",
    "OffloadPolicy",
    "Parity",
    "ReplicatedModule",
    "Report",
    "SetUp",
    "Stats",
    "Step",
    "StepLoss",
    "UnshardHandle",
    "Verdict",
    "assert_parity",
    "audit",
    "auto_shard",
    "clip_grad_norm_",
    "compare",
    "dump_gradients",
    "full_parameters",
    "fully_shard",
    "initialize",
    "load",
    "load_pretrained",
    "loss_weights",
    "micro_batches",
    "parity",
    "register_fsdp_forward_method",
    "replace_fsdp2",
    "replicate",
    "reproducible",
    "save",
    "set_embedding_accumulation",
    "set_gradient_reduce_sum",
    "set_reduction_tree",
    "share_comm_ctx",
    "stats",
]
