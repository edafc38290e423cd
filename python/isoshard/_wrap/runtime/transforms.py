"""Ends a forward that ran under `torch.func` or forward-mode differentiation, where an output is several tensors."""

from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from ... import _C
from ..._torch.internals import (
    base_of,
    in_forward_mode,
    outside_transforms,
    transform_runs_a_backward,
    under_transforms,
)
from ..._torch.pytrees import map_tensors, tensors_in
from ..parameters.stand_ins import stored_for


def end_forward(unit: _C.Unit, output: Any, more_follows: bool) -> Any:
    output = map_tensors(_apart_from_parameters, output)
    tensors = tensors_in(output)
    # A transform's own backward passes none of the engine's hooks, so nothing would gather the unit for it.
    must_stay = transform_runs_a_backward()
    if in_forward_mode() and not must_stay:
        tensors += [tangent for tensor in tensors if (tangent := forward_ad.unpack_dual(tensor).tangent) is not None]
    with outside_transforms():
        unit.after_forward([under_transforms(tensor) for tensor in tensors], more_follows or must_stay)
    return output


def _apart_from_parameters(tensor: Tensor) -> Tensor:
    """The engine would clone it too, but only its real tensor, which cannot be wrapped again."""
    base = base_of(under_transforms(tensor))
    return tensor if stored_for(base) is base else tensor.clone()
