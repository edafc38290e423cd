"""Makes initialisation write to shards what it would write to whole parameters.

DTensor fills each CPU rank's shard from that rank's generator, so ranks that share a seed get the same rows. Here every
rank draws the whole, as one process would, and keeps its own rows. An exact fill also uses rank 0's generator.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from ... import _C
from ..._torch.internals import handle, local_of, without_handler, written_by
from ..._torch.patching import replace_everywhere
from ..._torch.pytrees import map_tensors
from ..parameters.local_draws import RANDOM_FILLS
from ..parameters.shards import placed_like
from .views import Copy
from .wholes import engine_of, replicated_on, whole_of

_aten = torch.ops.aten
_DRAWS_LIKE = ("rand_like", "randn_like", "randint_like")
_DRAWS_FROM = ("bernoulli", "normal", "poisson")
_CUTS = (_aten.select.int, _aten.slice.Tensor, _aten.split.Tensor, _aten.split_with_sizes.default, _aten.unbind.int)
_COPIES = (_aten.copy_.default, _aten.fill_.Tensor)
# They take a matrix apart in ways that DTensor cannot follow.
_WHOLE_INITIALISERS = ("orthogonal_", "eye_", "dirac_", "sparse_", "trunc_normal_")
# On these devices, DTensor gives each shard its own part of the generator's stream for these draws.
_DEVICES_WITH_OFFSETS = ("cuda", "xpu")
_DRAWS_WITH_OFFSETS = (
    *(_aten.normal_.default, _aten.uniform_.default, _aten.bernoulli_.float, _aten.bernoulli.default),
    *(_aten.rand_like.default, _aten.randn_like.default, _aten.randint_like.default, _aten.randint_like.low_dtype),
)

_is_exact = False
_follows_views = False


def make_exact(is_exact: bool) -> None:
    global _is_exact
    _is_exact = is_exact
    watch()
    _watch_initialisers()


def follow_views(follows: bool) -> None:
    """It slows down some common operators on DTensors, so it is on only until training begins."""
    global _follows_views
    for operator in (*_CUTS, *_COPIES) if follows != _follows_views else ():
        handle(operator, (_cut if operator in _CUTS else _copy) if follows else None)
    _follows_views = follows


@contextmanager
def exactly() -> Iterator[None]:
    before = _is_exact, _follows_views
    make_exact(True)
    follow_views(True)
    try:
        yield
    finally:
        make_exact(before[0])
        follow_views(before[1])


@functools.cache
def watch() -> None:
    for name in (*RANDOM_FILLS, *_DRAWS_LIKE, *_DRAWS_FROM):
        packet = getattr(_aten, name)
        for overload in packet.overloads():
            if "out" not in overload:
                handle(getattr(packet, overload), _draw, overrules_torch=False)
    handle(_aten.eye.m_out, _eye, overrules_torch=False)


@functools.cache
def _watch_initialisers() -> None:
    for name in _WHOLE_INITIALISERS:
        initialiser = getattr(nn.init, name)
        replace_everywhere(initialiser, functools.wraps(initialiser)(functools.partial(_initialise, initialiser)))


def _room_for_whole(shard: DTensor) -> Tensor:
    return torch.empty(shard.shape, dtype=shard.dtype, device=local_of(shard).device)


def _rows_of(whole: Tensor, shard: DTensor) -> Tensor:
    return local_of(placed_like(whole, shard))


def _draw(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It draws from this rank's generator unless it is exact, since a rank may be filling its shard alone."""
    shard = next((argument for argument in args if isinstance(argument, DTensor)), None)
    if shard is None or (engine := engine_of(shard)) is None:
        return without_handler(operator, args, kwargs)
    device = local_of(shard).device
    if _is_exact:
        _follow_first_rank(engine, kwargs.get("generator"), device)
    elif not _would_repeat(operator, shard):
        return without_handler(operator, args, kwargs)
    reads_values = operator.overloadpacket.__name__ in _DRAWS_FROM
    first = map_tensors(whole_of, args[0]) if reads_values else _room_for_whole(shard)
    whole = operator(first, *map_tensors(whole_of, args[1:]), **kwargs)
    if not written_by(operator, args, kwargs):
        return placed_like(whole, shard)
    local_of(shard).copy_(_rows_of(whole, shard))
    return shard


def _would_repeat(operator: Any, shard: DTensor) -> bool:
    """Whether DTensor's own draw would give different rows the same numbers."""
    has_offsets = local_of(shard).device.type in _DEVICES_WITH_OFFSETS and operator in _DRAWS_WITH_OFFSETS
    is_cut = any(not (each.is_replicate() or each.is_partial()) for each in shard.placements)
    return is_cut and not has_offsets


def _eye(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Torch 2.11 would make each shard an identity matrix of its own."""
    if engine_of(shard := kwargs["out"]) is None:
        return without_handler(operator, args, kwargs)
    local_of(shard).copy_(_rows_of(operator(*args, out=_room_for_whole(shard)), shard))
    return shard


def _initialise(initialiser: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not _is_exact or (engine := engine_of(tensor)) is None:
        return initialiser(tensor, *args, **kwargs)
    assert isinstance(tensor, DTensor)
    _follow_first_rank(engine, kwargs.get("generator"), local_of(tensor).device)
    with torch.no_grad():
        return tensor.copy_(placed_like(initialiser(_room_for_whole(tensor), *args, **kwargs), tensor))


def _follow_first_rank(engine: _C.Engine, generator: torch.Generator | None, device: torch.device) -> None:
    """A script may have seeded each rank in its own way."""
    source: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    get, put = (
        (source.get_rng_state, source.set_rng_state)
        if generator is None
        else (generator.get_state, generator.set_state)
    )
    state, purpose = get(), "a random fill of a sharded parameter"
    if len(set(engine.share(purpose, b"%d" % _C.fingerprint(state)))) > 1:
        first = engine.share(purpose, state.numpy().tobytes())[0]
        put(torch.frombuffer(bytearray(first), dtype=torch.uint8))


def _cut(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    shard = args[0]
    is_plain = type(local_of(shard)) is Tensor or type(local_of(shard)) is nn.Parameter
    if not is_plain or engine_of(shard) is None or all(placement.is_replicate() for placement in shard.placements):
        return without_handler(operator, args, kwargs)
    place = 2 if operator in (_aten.split.Tensor, _aten.split_with_sizes.default) else 1
    dim = (args[place] if len(args) > place else kwargs.get("dim", 0)) % shard.ndim
    if not any(getattr(placement, "dim", None) == dim for placement in shard.placements):
        return without_handler(operator, args, kwargs)
    copy = Copy(shard, whole_of(shard).contiguous(), (Replicate(),) * shard.device_mesh.ndim)
    views = map_tensors(copy.follow, operator(copy.values, *args[1:], **kwargs))
    return map_tensors(functools.partial(replicated_on, shard.device_mesh), views)


def _copy(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target, source = args[:2]
    if isinstance(source, DTensor) or not isinstance(source, Tensor) or engine_of(target) is None:
        return without_handler(operator, args, kwargs)
    local_of(target).copy_(_rows_of(source.expand(target.shape), target))
    return target
