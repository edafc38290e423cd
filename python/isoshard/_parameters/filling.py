"""Makes initialisation write to shards what it would write to whole parameters.

DTensor fills each CPU rank's shard from that rank's generator, and writes through `weight[0]` to a copy. Here every
rank draws the whole, as one process would, and keeps its own rows.
"""

import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import _C
from .._compat import torch_internals
from .._compat.patching import replace_everywhere
from .._compat.torch_internals import dtensor_handlers, local_of, without_handler
from .._runtime.trees import map_tensors
from .._runtime.unit import Unit
from .shards import placed_like
from .wholes import engine_of, replicated_on, whole_of

_aten = torch.ops.aten
_FILLS = ("normal_", "uniform_", "bernoulli_", "random_", "exponential_", "log_normal_", "geometric_", "cauchy_")
_DRAWS_LIKE = ("rand_like", "randn_like", "randint_like")
_DRAWS_FROM = ("bernoulli", "normal", "poisson")
_CUTS = (_aten.select.int, _aten.slice.Tensor, _aten.split.Tensor, _aten.split_with_sizes.default, _aten.unbind.int)
_COPIES = (_aten.copy_.default, _aten.fill_.Tensor)
# They take a matrix apart in ways that DTensor cannot follow.
_WHOLE_INITIALISERS = ("orthogonal_", "eye_", "dirac_", "sparse_", "trunc_normal_")
_LONGEST_WAIT_SECONDS = 2

_is_exact = False
_follows_views = False
_units_checked = 0


def make_exact(is_exact: bool) -> None:
    global _is_exact
    _is_exact = is_exact
    watch_draws()
    _watch_initialisers()


def follow_views(follows: bool) -> None:
    """It slows down some common operators on DTensors, so it is on only until training begins."""
    global _follows_views
    handlers = dtensor_handlers()
    if follows and not _follows_views:
        handlers.update(dict.fromkeys(_CUTS, _cut) | dict.fromkeys(_COPIES, _copy))
    elif _follows_views and not follows:
        for operator in (*_CUTS, *_COPIES):
            del handlers[operator]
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
def watch_draws() -> None:
    for name in (*_FILLS, *_DRAWS_LIKE, *_DRAWS_FROM):
        packet = getattr(_aten, name)
        for overload in packet.overloads():
            if "out" not in overload:
                dtensor_handlers().setdefault(getattr(packet, overload), _draw)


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
    shard = next((argument for argument in args if isinstance(argument, DTensor)), None)
    if shard is None or (engine := engine_of(shard)) is None:
        return without_handler(operator, args, kwargs)
    generator = kwargs.get("generator")
    if not _is_exact:
        _warn_if_shards_repeat(shard, generator)
        return without_handler(operator, args, kwargs)
    _follow_first_rank(engine, generator, local_of(shard).device)
    reads_values = operator.overloadpacket.__name__ in _DRAWS_FROM
    first = map_tensors(whole_of, args[0]) if reads_values else _room_for_whole(shard)
    whole = operator(first, *map_tensors(whole_of, args[1:]), **kwargs)
    if not torch_internals.writes_to_first_argument(operator):
        return placed_like(whole, shard)
    local_of(shard).copy_(_rows_of(whole, shard))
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


class _PartOfShard(Tensor):
    """A view of a gathered parameter. What is written to it also reaches the shard."""

    __torch_function__ = torch_internals.NO_TORCH_FUNCTION
    whole: Tensor
    shard: DTensor

    @staticmethod
    def of(view: Tensor, whole: Tensor, shard: DTensor) -> Tensor:
        part = torch_internals.with_class(view, _PartOfShard)
        part.whole, part.shard = whole, shard
        return part

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        def plain(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, _PartOfShard):
                return tensor
            return tensor.whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        result, first = operator(*map_tensors(plain, args), **map_tensors(plain, kwargs or {})), args[0]
        if not isinstance(first, _PartOfShard):
            return result
        if torch_internals.writes_to_first_argument(operator):
            first.write_back()
            return first
        return map_tensors(lambda view: cls.of(view, first.whole, first.shard), result) if operator.is_view else result

    def write_back(self) -> None:
        """Its own elements alone: the rest of the shard may have changed since the gather."""
        is_mine = torch.zeros_like(self.whole, dtype=torch.bool)
        is_mine.as_strided(self.shape, self.stride(), self.storage_offset()).fill_(True)
        local = local_of(self.shard)
        local.copy_(torch.where(_rows_of(is_mine, self.shard), _rows_of(self.whole, self.shard), local))


def _cut(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    shard = args[0]
    is_plain = type(local_of(shard)) is Tensor or type(local_of(shard)) is nn.Parameter
    if not is_plain or engine_of(shard) is None or all(placement.is_replicate() for placement in shard.placements):
        return without_handler(operator, args, kwargs)
    place = 2 if operator in (_aten.split.Tensor, _aten.split_with_sizes.default) else 1
    dim = (args[place] if len(args) > place else kwargs.get("dim", 0)) % shard.ndim
    if not any(getattr(placement, "dim", None) == dim for placement in shard.placements):
        return without_handler(operator, args, kwargs)
    whole = whole_of(shard).contiguous()

    def distributed(view: Tensor) -> Tensor:
        return replicated_on(shard.device_mesh, _PartOfShard.of(view, whole, shard))

    return map_tensors(distributed, operator(whole, *args[1:], **kwargs))


def _copy(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target, source = args[:2]
    if isinstance(source, DTensor) or not isinstance(source, Tensor) or engine_of(target) is None:
        return without_handler(operator, args, kwargs)
    local_of(target).copy_(_rows_of(source.expand(target.shape), target))
    return target


def _warn_if_shards_repeat(shard: DTensor, generator: torch.Generator | None) -> None:
    """Once for each model. On an accelerator, DTensor gives each shard its own part of the stream."""
    global _units_checked
    cutting = [dim for dim, placement in enumerate(shard.placements) if not placement.is_replicate()]
    mesh = shard.device_mesh
    if _units_checked == Unit.count_made or mesh.device_type != "cpu" or not cutting or mesh.size(cutting[0]) == 1:
        return
    _units_checked = Unit.count_made
    state = str(_C.fingerprint((generator or torch.default_generator).get_state()))
    if _swap_with_neighbour(mesh, cutting[0], state) == state:
        warnings.warn(
            "isoshard: the ranks fill their shards of a parameter from the same random numbers, so its rows repeat. "
            "Call isoshard.initialize(model, seed=...), or isoshard.reproducible() before building the model.",
            stacklevel=3,
        )


def _swap_with_neighbour(mesh: DeviceMesh, dim: int, message: str) -> str | None:
    """Through the job's store, and not a collective, since a rank may be filling its shard alone."""
    ranks, store = dist.get_process_group_ranks(mesh.get_group(dim)), torch_internals.job_store()
    neighbour = ranks[(ranks.index(dist.get_rank()) + 1) % len(ranks)]
    prefix = f"isoshard/fill/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix += f"/{store.add(f'{prefix}/checks/{dist.get_rank()}', 1)}"
    store.set(f"{prefix}/{dist.get_rank()}", message)
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while not store.check([f"{prefix}/{neighbour}"]):
        if time.monotonic() > deadline:
            return None
        time.sleep(0.01)
    return store.get(f"{prefix}/{neighbour}").decode()
