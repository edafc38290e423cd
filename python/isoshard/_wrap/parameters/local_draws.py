"""Notices random fills that go round DTensor, as `weight.to_local().normal_()` does, after `to_empty`.

Ranks that share a seed then draw the same rows. The numbers are left as they are, since a script may have seeded each
shard on purpose, and the first forward compares them.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import _C
from ..._torch.internals import in_transform, is_fake, is_wrapper, local_of, parameter_slots
from ..._torch.patching import replace, replace_everywhere
from .slots import plain_name
from .store import store_of

RANDOM_FILLS = ("normal_", "uniform_", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "random_")
_SAMPLE = 16  # The elements of a shard that are compared.

# For each emptied shard, by the address of its memory: its module and its name.
_watched: dict[int, tuple["weakref.ref[nn.Module]", str]] = {}
# For each shard that was drawn into: a fingerprint of the generator before the first draw.
_drawn: "weakref.WeakKeyDictionary[nn.Module, dict[str, int]]" = weakref.WeakKeyDictionary()

# By a shard's name: its place among the shards, and what it was drawn from and holds.
Draws = dict[str, tuple[str, str]]


def watch(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        _drawn.pop(module, None)
        for name, parameter in module.named_parameters(recurse=False):
            is_shard = isinstance(parameter, DTensor) and store_of(parameter) is not None
            if is_shard and (address := _address_of(local_of(parameter))):
                _watched[address] = weakref.ref(module), name
    for name in RANDOM_FILLS if _watched else ():
        if name not in vars(Tensor):
            replace(Tensor, name, _noting(getattr(Tensor, name)))
    # This is the one initialiser that draws into another tensor, and then copies.
    if _watched and not hasattr(nn.init.orthogonal_, "notes_draws"):
        replace_everywhere(nn.init.orthogonal_, _noting(nn.init.orthogonal_))


def forget(modules: Mapping[nn.Module, str]) -> None:
    """Torch gets its own methods back once no shard is watched."""
    for module in modules:
        _drawn.pop(module, None)
    for address, (reference, _) in list(_watched.items()):
        if reference() is None or reference() in modules:
            del _watched[address]
    for name in () if _watched else RANDOM_FILLS:
        if getattr(vars(Tensor).get(name), "notes_draws", False):
            delattr(Tensor, name)


def describe(prefixes: Mapping[nn.Module, str]) -> Draws:
    """It leaves out a shard that has since been given one value throughout."""
    draws = {}
    for module, prefix in prefixes.items():
        for name, state in _drawn.get(module, {}).items():
            if not isinstance(shard := parameter_slots(module).get(name), DTensor):
                continue
            # Shards may differ in their number of rows, and still begin alike.
            local, coordinate = local_of(shard).detach(), shard.device_mesh.get_coordinate() or ()
            sample = (local[0] if local.ndim > 1 and local[0].numel() > 1 else local).flatten()[:_SAMPLE].cpu()
            place = [at for at, each in zip(coordinate, shard.placements, strict=True) if not each.is_replicate()]
            if not sample.eq(sample[0]).all():
                draws[plain_name(prefix + name)] = repr(place), f"{state} {_C.fingerprint(sample.contiguous())}"
    return draws


def find_repeated(draws_by_rank: Iterable[Draws]) -> str | None:
    """The name of a parameter of which two different shards are the same draw."""
    places: dict[tuple[str, str], str] = {}
    for draws in draws_by_rank:
        for name, (place, content) in draws.items():
            if places.setdefault((name, content), place) != place:
                return name
    return None


def _address_of(tensor: Tensor) -> int:
    has_memory = not is_wrapper(tensor) and not is_fake(tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if has_memory else 0


def _noting(method: Any) -> Any:
    @functools.wraps(method)
    def draw(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not in_transform():
            _note(tensor, kwargs.get("generator"))
        return method(tensor, *args, **kwargs)

    vars(draw)["notes_draws"] = True
    return draw


def _note(tensor: Tensor, generator: torch.Generator | None) -> None:
    reference, name = _watched.get(address := _address_of(tensor), (lambda: None, ""))
    shard = None if (module := reference()) is None else parameter_slots(module).get(name)
    if module is not None and shard is not None and _address_of(local_of(shard)) == address:
        source: Any = torch if tensor.is_cpu else torch.get_device_module(tensor.device)
        state = source.get_rng_state() if generator is None else generator.get_state()
        _drawn.setdefault(module, {}).setdefault(name, _C.fingerprint(state))
