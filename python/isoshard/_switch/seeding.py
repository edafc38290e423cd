"""Hears the seeds that a script gives to torch, NumPy and Python."""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch

from .._torch.patching import replace_everywhere, wrapping
from .._training import seeds
from .._training.fetching import is_beside_training
from .clock import Clock


def watch(clock: Clock) -> None:
    def seed(library: str, give_seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_beside_training() or seeds.will_be_restored():
            return give_seed(*args, **kwargs)
        with clock.seeding() as note:
            result, given = give_seed(*args, **kwargs), next(iter((*args, *kwargs.values())), None)
            if library == "torch":
                note(library, torch.initial_seed() if given is None else int(given))
            else:
                note(library, int(given) if isinstance(given, Integral) else seeds.States().digests[library])
        return result

    @contextmanager
    def fork(fork_rng: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        with fork_rng(*args, **kwargs), seeds.temporary_rng_scope():
            yield

    functions: list[Callable[..., Any]] = [torch.manual_seed, torch.seed, np.random.seed, random.seed]
    for library, function in zip(("torch", *seeds.LIBRARIES), functions, strict=True):
        replace_everywhere(function, wrapping(function, functools.partial(seed, library)))
    replace_everywhere(torch.random.fork_rng, wrapping(torch.random.fork_rng, fork))
