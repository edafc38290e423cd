"""What `unshard` and `finalize_backward` return with `async_op`."""

from torch.distributed import fsdp

from .unit import Unit

_unfinished: dict["ReductionHandle", None] = {}


class GatherHandle(fsdp.UnshardHandle):
    def __init__(self, unit: Unit) -> None:
        self._units = unit.with_lenders()
        for each in self._units:
            each.model.link()
            if not each.is_fake:
                each.core.start_gather()

    def wait(self) -> None:
        for unit in self._units:
            unit.finish_gather()


class ReductionHandle(getattr(fsdp, "GradientReductionHandle", fsdp.UnshardHandle)):  # type: ignore[misc]
    def __init__(self, unit: Unit) -> None:
        unit.core.start_reduce()
        self._unit = unit
        _unfinished[self] = None

    def wait(self) -> None:
        if self in _unfinished:
            del _unfinished[self]
            self._unit.core.finish_reduce()


def finish_reductions() -> None:
    """Call it before `.grad` is used or cleared, in case the user has not waited."""
    for handle in list(_unfinished):
        handle.wait()
