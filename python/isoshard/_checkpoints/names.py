"""Names in a checkpoint: a module's own, without what wrappers add, as stock `get_state_dict` gives them."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._torch.internals import uncompiled
from .._wrap.parameters.buffers import is_uninitialised, own_tensors, was_emptied
from .._wrap.parameters.slots import plain_name
from .._wrap.parameters.stand_ins import stored_for
from .regions import require_current_meshes
from .storage.locations import Location


def modules_in(model: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    modules = list(model) if isinstance(model, list | tuple) else [model]
    if not modules:
        raise ValueError("isoshard: the list of models is empty.")
    return list(map(unwrapped, modules))


def unwrapped(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}. Pass the path, then the nn.Module or a list of them.")
    model = uncompiled(model)
    return unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


def numbered(section: str, place: int) -> str:
    return f"{section}_{place}" if place else section


class Models:
    """Models whose names all differ, as a pipeline's stages do, share one section. Others have one each."""

    def __init__(self, modules: list[nn.Module], are_apart: bool = False) -> None:
        self.modules = modules
        self.states = [module.state_dict() for module in modules]
        for key, value in (item for state in self.states for item in state.items()):
            if isinstance(value, Tensor) and value.is_meta:
                raise RuntimeError(f"'{key}' is on the meta device. Call to_empty first.")
        names = [plain_name(name) for state in self.states for name in state]
        are_apart = are_apart or len(set(names)) < len(names)
        self.sections = [numbered("model", place if are_apart else 0) for place in range(len(modules))]
        self.parameters = {
            self.qualified(place, name): stored_for(parameter)
            for place, module in enumerate(modules)
            for name, parameter in module.named_parameters()
        }
        require_current_meshes(self.parameters)

    def qualified(self, place: int, name: str) -> str:
        """Unique among all the models."""
        return plain_name(name if self.sections[place] == "model" else f"{self.sections[place]}.{name}")

    def by_section(self) -> dict[str, dict[str, Any]]:
        sections: dict[str, dict[str, Any]] = {}
        for section, state in zip(self.sections, self.states, strict=True):
            sections.setdefault(section, {}).update({plain_name(name): value for name, value in state.items()})
        return sections

    def require_filled(self) -> None:
        """It reads only this rank's values, and none once a wrapped model's first forward has checked them."""
        for root, state in zip(self.modules, self.states, strict=True):
            emptied = [(path, module) for path, module in root.named_modules() if was_emptied(module)]
            saved = set(map(plain_name, state)) if emptied else set()
            for path, module in emptied:
                for name, _ in own_tensors(module):
                    if (key := plain_name(f"{path}.{name}")) in saved and is_uninitialised(module, name):
                        raise RuntimeError(
                            f"isoshard: '{key}' still holds what to_empty left in it. Fill all of it before the save: "
                            "in its module's reset_parameters, or from a checkpoint that has it."
                        )

    def names_by_group(self, optimizer: torch.optim.Optimizer) -> list[dict[str, Tensor]]:
        """Each of the optimizer's groups, with its parameters by name."""
        names = {parameter: name for name, parameter in reversed(self.parameters.items())}
        for group in optimizer.param_groups:
            group["params"][:] = map(stored_for, group["params"])
            for parameter in group["params"]:
                if parameter not in names:
                    raise RuntimeError(
                        f"the optimizer has a parameter of shape {list(parameter.shape)} that is not in the model. "
                        "Pass a module that holds all of the optimizer's parameters, or a list of them."
                    )
        return [{names[parameter]: parameter for parameter in group["params"]} for group in optimizer.param_groups]


def digest(names: Iterable[str]) -> str:
    """Ranks compare this in place of a long list."""
    return hashlib.sha256(repr(list(names)).encode()).hexdigest()[:16]


def require_same(ours: Collection[str], saved: Collection[str], what: str, path: Location, is_part: bool) -> None:
    """With `is_part`, other ranks may hold what this one lacks."""
    unwanted = set() if is_part else set(saved) - set(ours)
    for extra, has, lacks in ((set(ours) - set(saved), what, path), (unwanted, path, what)):
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise RuntimeError(
                f"isoshard: {has} has '{min(extra)}'{more}, which {lacks} lacks. Build it as it was when it was saved."
            )
