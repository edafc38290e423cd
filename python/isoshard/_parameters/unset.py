"""Shows whether an initialiser has written to a tensor."""

import torch
from torch import Tensor

from .._compat.torch_internals import local_of


def unset_value_for(tensor: Tensor) -> float:
    """No mask is all false, and no table of indices is all the least integer."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return False if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).min or torch.iinfo(tensor.dtype).max


def is_unset(tensor: Tensor) -> bool:
    local = local_of(tensor).detach()
    if local.is_floating_point() or local.is_complex():
        return bool(local.isnan().any())
    return local.numel() > 1 and bool(local.eq(unset_value_for(local)).all())
