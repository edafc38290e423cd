"""Makes the code that `torch.compile` runs for an input depend on that input alone.

Left alone, it compiles the first shape that it sees for that shape, tunes a general kernel to the second, and stops
compiling after a few more. Those three round differently, and ranks see different inputs first, as a resumed run does.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from .._torch import internals
from .._torch.patching import around, require_called

MOST_COMPILATIONS = 4096  # Each compilation of a function takes seconds and is kept, so no useful run needs more.
_FEWER = (
    "Pad batches to a few lengths, and pass numbers that change as tensors. TORCH_LOGS=recompiles shows what changes."
)
_STANCES_WITH_HISTORY = ("eager_then_compile", "aot_eager_then_compile", "eager_on_recompile")


def specialize_on_every_input() -> Callable[[], None]:
    """Returns a check that the compiler has gone through these patches, if it has built a graph since."""
    graphs_before = internals.count_compiled_graphs()
    _require_no_history(internals.compiler_stance())
    internals.pin_inductor()

    @around(*internals.COMPILE_FRAME, is_checked=True)
    def _(compile_frame: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with internals.static_compilation():
            return compile_frame(*args, **kwargs)

    @around(*internals.CHOOSE_DYNAMIC_SIZES, is_checked=True)
    def _(choose: Callable[..., Any], tensor: Any, tx: Any, source: Any, _: bool, *args: Any, **kwargs: Any) -> Any:
        """Sizes are static even if the script marks them. A jagged size cannot be, but those of its values are."""
        return choose(tensor, tx, source, not tensor.is_nested, *args, **kwargs)

    @around(*internals.EXCEEDS_RECOMPILE_LIMIT, is_checked=True)
    def _(exceeds_limit: Callable[..., tuple[bool, str]], cache_size: Any, compile_id: Any) -> tuple[bool, str]:
        if compile_id.frame_compile_id >= MOST_COMPILATIONS:
            raise RuntimeError(f"isoshard: a function has been compiled {MOST_COMPILATIONS} times. {_FEWER}")
        if exceeds_limit(cache_size, compile_id)[0]:
            _warn_of_time()
        return False, ""

    @around(*internals.SET_STANCE)
    def _(set_stance: Callable[..., None], self: Any, stance: str = "default", **options: Any) -> None:
        _require_no_history(stance)
        set_stance(self, stance, **options)

    def require_adapted() -> None:
        if internals.count_compiled_graphs() > graphs_before:
            require_called("torch", "convert_frame._compile", "convert_frame.exceeds_recompile_limit")
            require_called("torch", "builder._automatic_dynamic")

    return require_adapted


def _require_no_history(stance: str) -> None:
    if stance in _STANCES_WITH_HISTORY:
        raise RuntimeError(
            f"isoshard: under the compiler's stance '{stance}', whether a micro-batch runs compiled depends on what "
            "its rank has run before. Remove the call of set_stance."
        )


@functools.cache
def _warn_of_time() -> None:
    warnings.warn(
        f"isoshard: in reproducible mode torch.compile compiles each new shape, which takes time. {_FEWER}",
        stacklevel=1,
    )
