"""A pickle names a class by its module, so these modules also answer to the names that they were released under."""

import sys

from .._api import statistics
from .._precision import policies
from .._training import optim, sampler


def keep_released_names() -> None:
    released = {"controls": statistics, "optim": optim, "policies": policies, "sampler": sampler}
    sys.modules.update({f"isoshard._{name}": module for name, module in released.items()})
