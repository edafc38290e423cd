"""The mixed-precision policy that `fully_shard` and `replicate` take."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import torch
from torch.distributed import fsdp

from ... import _C

_UNDERSTOOD = {"param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs", "param_dtype_override_fn"}


@dataclass(frozen=True)
class MixedPrecisionPolicy(fsdp.MixedPrecisionPolicy):
    """Torch's policy, with a compute dtype for each parameter.

    `overrides` maps a glob pattern on a parameter's name within the wrapped module to its compute dtype, as in
    `{"*norm.weight": torch.float32}`. `None` keeps the stored dtype, and the first match wins.

    Gradients are summed in fp32 unless `reduce_dtype` names a narrower type, which rounds the total after each
    backward. With `grad_dtype=torch.float32`, a cast parameter accepts an fp32 gradient from a backward that makes
    one, and adds up its uses in fp32. That changes bits, and doubles the bytes that are exchanged.
    """

    overrides: Mapping[str, torch.dtype | None] = field(default_factory=dict, kw_only=True, hash=False)
    grad_dtype: torch.dtype | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.overrides, Mapping) or not all(isinstance(key, str) for key in self.overrides):
            raise TypeError(f"isoshard: overrides is {self.overrides!r}. Give a dict from name patterns to dtypes.")


def overrides_of(policy: fsdp.MixedPrecisionPolicy) -> Mapping[str, torch.dtype | None]:
    return policy.overrides if isinstance(policy, MixedPrecisionPolicy) else {}


def precision_of(policy: fsdp.MixedPrecisionPolicy) -> _C.Precision:
    """Checks the policy, and gives the part of it that the engine applies."""
    if not isinstance(policy, fsdp.MixedPrecisionPolicy):
        raise TypeError(f"isoshard: mp_policy is a {type(policy).__name__}. Pass a MixedPrecisionPolicy.")
    for option in fields(fsdp.MixedPrecisionPolicy):
        if option.name not in _UNDERSTOOD and getattr(policy, option.name) != option.default:
            raise NotImplementedError(f"isoshard: the policy option {option.name} is not supported. Leave it unset.")
    dtypes = {name: getattr(policy, name) for name in ("param_dtype", "reduce_dtype", "output_dtype")}
    dtypes["grad_dtype"] = policy.grad_dtype if isinstance(policy, MixedPrecisionPolicy) else None
    dtypes |= {f"the override for '{pattern}'": dtype for pattern, dtype in overrides_of(policy).items()}
    for name, dtype in dtypes.items():
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"isoshard: {name} is {dtype!r}. Use a torch.dtype, such as torch.bfloat16, or None.")
    return _C.Precision(
        policy.param_dtype, policy.reduce_dtype, list(overrides_of(policy).items()), dtypes["grad_dtype"]
    )
