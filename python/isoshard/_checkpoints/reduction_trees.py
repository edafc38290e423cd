"""The reduction tree, which belongs to the run. It is filed by parameter, so that it survives another wrapping."""

import json
import warnings
from collections import defaultdict

from .. import _C
from .._wrap.runtime.model import named_units, unit_holding
from .._wrap.runtime.reduction_tree import DEFAULT_FAN_IN, FanIn, fan_in_of, tree_from
from .._wrap.runtime.unit import Unit
from .names import Models
from .reader import Reader

SECTION, VERSION = "isoshard_reduction_tree", 1

Trees = list[tuple[list[Unit], _C.ReductionTree]]


def to_save(models: Models) -> dict[str, str]:
    """Empty for the left fold."""
    units = {name: unit_holding(parameter) for name, parameter in models.parameters.items()}
    fan_ins = {name: fan_in_of(unit) for name, unit in units.items() if unit is not None}
    return {name: json.dumps({"version": VERSION, "fan_in": fan_in}) for name, fan_in in fan_ins.items() if fan_in}


def to_restore(reader: Reader, models: Models) -> Trees:
    """Units for which the checkpoint has no tree keep their own."""
    saved = reader.read_whole(reader.under((SECTION,))) or {}
    by_unit: dict[Unit, FanIn] = {}
    for name, parameter in models.parameters.items():
        if name not in saved or (unit := unit_holding(parameter)) is None:
            continue
        entry = json.loads(saved[name])
        if (version := entry["version"]) != VERSION:
            raise RuntimeError(f"the reduction tree in {reader.path} has version {version!r}. Upgrade isoshard.")
        fan_in = tuple(entry["fan_in"])
        if by_unit.setdefault(unit, fan_in) != fan_in:
            raise RuntimeError(
                f"the parameters of '{unit.label}' have the reduction trees {by_unit[unit]} and {fan_in} in "
                f"{reader.path}. Wrap them as separate units."
            )
    if replaced := next(
        (unit for unit, fan_in in by_unit.items() if fan_in_of(unit) not in ((), DEFAULT_FAN_IN, fan_in)), None
    ):
        warnings.warn(
            f"isoshard: the reduction tree {by_unit[replaced]} of {reader.path} replaces the model's "
            f"{fan_in_of(replaced)}. To change a run's tree, call set_reduction_tree after the load.",
            stacklevel=1,
        )
    return _by_model_and_tree(models, by_unit)


def _by_model_and_tree(models: Models, by_unit: dict[Unit, FanIn]) -> Trees:
    """Units that are declared together count their backwards together."""
    trees: Trees = []
    for module in models.modules:
        units, alike = named_units(module), defaultdict(list)
        # A root with no parameters of its own goes with the rest.
        usual = next((by_unit[unit] for unit in units if unit in by_unit), None)
        for unit in units:
            if fan_in := by_unit.get(unit, None if unit.entries else usual):
                alike[fan_in].append(unit)
        trees += [(members, tree_from(fan_in)) for fan_in, members in alike.items()]
    return trees
