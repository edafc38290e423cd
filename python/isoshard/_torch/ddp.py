"""DDP's private names. Its reducer is the C++ object that averages the gradients."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch.nn.parallel import DistributedDataParallel

from .patching import replace

# These time or tune the reducer's own buckets.
_HARMLESS = {
    *("_set_static_graph", "_rebuild_buckets", "prepare_for_forward", "prepare_for_backward"),
    *("_set_manual_finalization_required", "_should_finalize_after_backward", "_finalize_backward_manual"),
    *("_check_reducer_finalized", "set_error_and_log"),
}


def refuse_hook(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "isoshard: in reproducible mode the order of the sum is fixed, so DDP takes no hook that communicates or steps "
        "an optimizer. Remove register_comm_hook, or the option that calls it, such as overlap_with_ddp."
    )


class NoReducer:
    """Stands where DDP keeps its reducer and its logger."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        def call(*args: object, **kwargs: object) -> bool:
            if name not in _HARMLESS:
                raise RuntimeError(f"isoshard: in reproducible mode DDP has no reducer for {name}. Remove the call.")
            return False

        return object.__getattribute__(self, name) if name.startswith("__") else call


def replace_reducer(wrap: Callable[[Any], None]) -> None:
    """`wrap` gets each DDP that is made, copied or unpickled, at the point where it would have made its reducer."""

    def start(ddp: Any, *args: object, **kwargs: object) -> None:
        ddp.reducer = ddp.logger = NoReducer()
        wrap(ddp)

    replace(DistributedDataParallel, "_ddp_init_helper", start)
    replace(DistributedDataParallel, "_register_accum_grad_hook", lambda _: None)  # The reducer in Python.
    for name in ("_register_builtin_comm_hook", "_register_buffer_comm_hook"):
        replace(DistributedDataParallel, name, refuse_hook)


def joinables_of(join: Any) -> list[Any]:
    return join._joinables if join._enable else []  # type: ignore[no-any-return]


def is_compiled(module: Any) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules
