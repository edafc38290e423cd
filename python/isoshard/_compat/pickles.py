"""A pickle names a class by its module, so these modules also answer to the names that they were released under."""

import sys

from .._api import controls
from .._precision import policies
from .._training import optim, sampler


def keep_released_names() -> None:
    for module in (controls, optim, policies, sampler):
        sys.modules[f"isoshard._{module.__name__.rpartition('.')[2]}"] = module
