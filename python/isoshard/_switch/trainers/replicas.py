"""What a trainer would have left to DDP, or to one plain process, runs on isoshard in reproducible mode."""

from torch import nn

from ..._wrap.api.auto import units_of
from ..._wrap.api.controls import stock_fsdp_modules
from ..._wrap.api.wrap import follow_ddps_ignore_list, replicate
from ..._wrap.runtime.model import named_units


def replicate_if_unwrapped(model: nn.Module) -> bool:
    if named_units(model) or stock_fsdp_modules(model) or not any(p.requires_grad for p in model.parameters()):
        return False
    follow_ddps_ignore_list(model)
    for blocks in units_of(model):
        replicate(blocks)
    replicate(model)
    return True
