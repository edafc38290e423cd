"""Seeds the generators that a dataset or a collator keeps for itself. Each rank and each worker has a copy of them."""

import functools
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from .seeds import derive

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEPTH = 4  # As for a transform in a list, in a composed transform, in a dataset.
_LONGEST_LIST = 64  # A longer one holds data.

# Each generator, with the seed that its owner was given.
Found = list[tuple[Any, int]]


def generators_in(*owners: object) -> Found:
    found: dict[int, tuple[Any, int]] = {}
    seen, level = set[int](), list(owners)
    for _ in range(_DEPTH):
        level, owners = [], tuple(each for each in level if id(each) not in seen)
        for owner in owners:
            seen.add(id(owner))
            seed = members.get("seed") if (members := _members_of(owner)) else None
            for member in members.values():
                if isinstance(member, _KINDS) and not isinstance(member, random.SystemRandom):
                    found.setdefault(id(member), (member, seed if isinstance(seed, int) else 0))
                elif not isinstance(member, str | int | float | torch.Tensor | np.ndarray | type | ModuleType | None):
                    level.append(member)
    return list(found.values())


def _members_of(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, list | tuple):
        return dict(enumerate(owner)) if len(owner) <= _LONGEST_LIST else {}
    if isinstance(owner, functools.partial):
        return dict(enumerate([owner.func, *owner.args])) | owner.keywords
    if isinstance(owner, MethodType):
        return _members_of(owner.__self__)
    members = dict(getattr(owner, "__dict__", {}))
    # The collators of transformers would make theirs in the first call, from their seed and the worker's number.
    if "_generator_pid" in members and members.get("seed") is not None:
        owner.generator, owner._generator_pid = owner.get_generator(owner.seed), os.getpid()
        members["generator"] = owner.generator
    return members


@contextmanager
def seeded(generators: Found, seed: int) -> Iterator[None]:
    """They are put back afterwards, since a sampler may draw from one too."""
    with ExitStack() as undoing:
        for place, (generator, given) in enumerate(generators):
            own = derive("own generator", seed, given, place)
            if isinstance(generator, torch.Generator):
                undoing.callback(generator.set_state, generator.get_state())
                generator.manual_seed(own)
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                undoing.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(own).state
            elif isinstance(generator, np.random.RandomState):
                undoing.callback(generator.set_state, generator.get_state(legacy=False))
                generator.seed(own % (1 << 32))
            else:
                undoing.callback(generator.setstate, generator.getstate())
                generator.seed(own)
        yield
