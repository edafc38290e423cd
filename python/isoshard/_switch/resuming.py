"""Keeps the run's seed and step in each optimizer's groups, where every kind of checkpoint takes them along."""

import json
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .._torch.patching import around
from .clock import Clock

KEY, VERSION = "isoshard_run", 1


def watch(clock: Clock) -> None:
    @around(Optimizer, "state_dict")
    def _(state_dict: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
        run = clock.run
        saved: dict[str, object] = {"version": VERSION, "seed": run.seed, "step": run.step}
        if len(set(run.seeds.values())) > 1:
            saved["seeds"] = run.seeds
        if passes := clock.pass_seeds.unfinished():
            saved["passes"] = passes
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
            clock.resume(saved["seed"], saved["step"], saved.get("seeds"))
            clock.run.saved_size = saved.get("size")
            clock.pass_seeds.resume(saved.get("passes", []), saved.get("places"))


def _read(text: str) -> dict[str, Any]:
    saved: dict[str, Any] = json.loads(text)
    if saved.get("version") != VERSION:
        raise RuntimeError(f"isoshard: the optimizer's '{KEY}' has version {saved.get('version')!r}. Upgrade isoshard.")
    return saved
