"""The parameters and buffers that DDP is told to ignore. Under `replicate` too, each rank keeps its own."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from ..._torch.internals import is_ignored_by_ddp, names_that_ddp_ignores

_ATTRIBUTE = "_isoshard_unshared"


def shared_buffers(module: nn.Module) -> Iterator[Tensor]:
    """Those of a module's own buffers that replicas keep alike."""
    left_out = vars(module).get(_ATTRIBUTE, ())
    return (buffer for name, buffer in module.named_buffers(recurse=False) if name not in left_out)


def named_for_ddp(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each one's full name, its module, and its name there. As under DDP, a name that fits nothing is passed over."""
    listed = names_that_ddp_ignores(model)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for named in (module.named_parameters, module.named_buffers):
            for name, tensor in named(prefix, recurse=False, remove_duplicate=False):
                if name in listed or is_ignored_by_ddp(tensor):
                    yield name, module, name.rpartition(".")[2]


def note(module: nn.Module, names: Iterable[str]) -> None:
    """The note is kept on the tensors' own module, so it holds for whichever unit takes that, and for copies."""
    vars(module)[_ATTRIBUTE] = frozenset(names).union(vars(module).get(_ATTRIBUTE, ()))


def parameters_in(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return [
        parameter
        for module in (child for module in modules for child in module.modules())
        for name, parameter in module.named_parameters(recurse=False)
        if name in vars(module).get(_ATTRIBUTE, ())
    ]
