"""Whether a script's hooks would miss `.grad` between micro-batches, where a step dealt by branches has none."""

import inspect
from collections.abc import Iterable

_TRAINERS = ("transformers", "trl", "lightning", "pytorch_lightning", "isoshard")


def may_read_gradients(owners: Iterable[object], hooks: Iterable[str]) -> bool:
    """It goes by the names in their code. A wrong yes costs only traffic."""
    found = (vars(kind).get(hook) for owner in owners for kind in type(owner).__mro__ for hook in hooks)
    functions = filter(inspect.isfunction, (inspect.unwrap(each) for each in found if callable(each)))
    own = (each for each in functions if str(each.__module__).split(".")[0] not in _TRAINERS)
    names = (name for function in own for name in function.__code__.co_names)
    return any("grad" in name and name != "no_grad" and "accumulat" not in name for name in names)
