"""Sharded data-parallel training whose gradients do not depend on the strategy or the number of ranks."""

__version__ = "0.1.0"

# ruff: noqa: E402
from ._build_check import extension_folder as _extension_folder
from ._cli.start import start_if_command as _start_if_command

_start_if_command()
__path__.append(_extension_folder())

from torch.distributed.fsdp import UnshardHandle

from ._api.auto import auto_shard
from ._api.controls import set_embedding_accumulation, set_gradient_reduce_sum, set_reduction_tree
from ._api.full_parameters import full_parameters
from ._api.initializing import initialize
from ._api.modules import FSDPModule, ReplicatedModule, register_fsdp_forward_method, share_comm_ctx
from ._api.statistics import Stats, stats
from ._api.wrap import fully_shard, replicate
from ._checkpoints import Checkpoints, load, save
from ._compat.pickles import keep_released_names as _keep_released_names
from ._compat.switch import replace_fsdp2
from ._ledger.recording import Ledger
from ._parity import Parity, Report, SetUp, Verdict, assert_parity, compare, dump_gradients, parity
from ._precision.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from ._pretrained.loading import load_pretrained
from ._reproducible.auditing import Finding, audit
from ._reproducible.switch import reproducible
from ._training.losses import ExpertLosses, StepLoss, loss_weights
from ._training.muon import Muon
from ._training.optim import AdamW, clip_grad_norm_
from ._training.sampler import MicroBatchSampler, Step

_keep_released_names()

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
