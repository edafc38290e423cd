"""Puts isoshard in the place of FSDP2, for trainers that call `fully_shard` themselves."""

from types import ModuleType

from torch.distributed import fsdp

from .._torch.internals import fsdp2_namespaces, replicate_namespaces
from .._torch.patching import importers_of, replace
from .._wrap.api.modules import register_fsdp_forward_method, share_comm_ctx
from .._wrap.api.wrap import fully_shard, replicate_as_dtensors, replicate_like_ddp
from . import trainers

_STOCK = {ours: getattr(fsdp, ours.__name__) for ours in (fully_shard, register_fsdp_forward_method, share_comm_ctx)}
_REPLICATES = {
    ours: namespaces[0].replicate
    for ours, namespaces in zip((replicate_like_ddp, replicate_as_dtensors), replicate_namespaces(), strict=True)
}


def replace_fsdp2() -> None:
    """From now on, `torch.distributed.fsdp.fully_shard` and torch's composable `replicate` are isoshard's.

    That holds for modules that have already imported them too. Call it before the model is wrapped.
    """
    for ours, stock in (_STOCK | _REPLICATES).items():
        for module, name in _users_of(stock):
            setattr(module, name, ours)
    for namespace in fsdp2_namespaces():
        for function in _STOCK:
            replace(namespace, function.__name__, function)
    for namespaces, ours in zip(replicate_namespaces(), _REPLICATES, strict=True):
        for namespace in namespaces:
            vars(namespace)["replicate"] = ours
    trainers.allow_fsdp_anywhere()


def _users_of(stock: object) -> list[tuple[ModuleType, str]]:
    return [pair for pair in importers_of(stock) if pair[0].__name__.partition(".")[0] not in ("torch", "isoshard")]
