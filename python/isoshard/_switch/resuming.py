"""Keeps the run's seed, step and tree in each optimizer's groups, where every kind of checkpoint takes them along."""

import json
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .._torch.patching import around
from .._wrap.runtime.model import live_units
from .._wrap.runtime.reduction_tree import FanIn, declare, fan_in_of, tree_from
from .clock import Clock
from .run import Run
from .unmarked import SAVED_AFTER_A_FORWARD

KEY, VERSION = "isoshard_run", 2


def watch(clock: Clock) -> None:
    @around(Optimizer, "state_dict")
    def _(state_dict: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
        run = clock.run
        saved: dict[str, object] = {"version": VERSION, "seed": run.seed, "step": run.step, "fan_in": run.fan_in}
        if len(set(run.seeds.values())) > 1:
            saved["seeds"] = run.seeds
        if passes := clock.pass_seeds.unfinished():
            saved["passes"] = passes
        if clock.has_stray_forward:
            saved["after_forward"] = True
        if run.size is not None:
            saved["size"], saved["places"] = run.size.saved, clock.pass_seeds.places()
        for group in optimizer.param_groups:
            group[KEY] = json.dumps(saved)
        return state_dict(optimizer)

    @around(Optimizer, "load_state_dict")
    def _(load: Callable[[Optimizer, Any], None], optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        saved = next((_read(group[KEY]) for group in state_dict["param_groups"] if KEY in group), None)
        load(optimizer, state_dict)
        if saved is not None and saved["step"] > 0:
            if saved.get("after_forward"):
                clock.findings.require_allowed(SAVED_AFTER_A_FORWARD)
            clock.resume(saved["seed"], saved["step"], saved.get("seeds"))
            _follow_tree(clock.run, tuple(saved.get("fan_in", ())))  # In version 1, the default was the left fold.
            clock.run.saved_size = saved.get("size")
            clock.pass_seeds.resume(saved.get("passes", []), saved.get("places"))


def _follow_tree(run: Run, saved: FanIn) -> None:
    """A tree that the user has declared stays."""
    before, run.usual_fan_in = run.fan_in, saved
    for model in dict.fromkeys(unit.model for unit in [*live_units.values()]) if run.fan_in != before else ():
        declare([unit for unit in model.units if fan_in_of(unit) == before], tree_from(run.fan_in))


def _read(text: str) -> dict[str, Any]:
    saved: dict[str, Any] = json.loads(text)
    if saved.get("version") not in (1, VERSION):
        raise RuntimeError(f"isoshard: the optimizer's '{KEY}' has version {saved.get('version')!r}. Upgrade isoshard.")
    return saved
