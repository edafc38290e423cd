"""Finds the repeated blocks of a model."""

from collections import Counter

from torch import nn

from ..._torch.internals import no_split_classes


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that every rank can be counted on to call: never one of a layer's experts.

    A Hugging Face model names their classes. Elsewhere they are the members of a `ModuleList` or `Sequential` that
    share a class.
    """
    named = {name for module in model.modules() for name in no_split_classes(module)}
    is_in_container = {child for module in model.modules() if _is_container(module) for child in module.children()}
    blocks: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        classes = Counter(type(child) for child in module.children() if _has_parameters(child))
        for name, child in module.named_children():
            if "expert" in name.lower() or not _has_parameters(child):
                continue
            is_named = type(child).__name__ in named and child in is_in_container
            is_repeated = _is_container(module) and classes[type(child)] > 1 and _has_forward(child)
            if is_named or (is_repeated and not _holds_named(child, named)):
                blocks[child] = None
            else:
                visit(child)

    visit(model)
    return list(blocks)


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _holds_named(module: nn.Module, named: set[str]) -> bool:
    return any(type(inner).__name__ in named for inner in module.modules() if inner is not module)
