"""Carries `isoshard run` into the Python processes that a script starts. running.py puts this folder on PYTHONPATH.

Any Python may import this file, so it needs only the standard library. It waits for an import of torch.
"""

import importlib.util
import os
import sys
from typing import Any

# isoshard imports or patches these, which it cannot do while one of them is half imported.
_LIBRARIES = (
    "torch",
    "isoshard",
    "safetensors",
    "triton",
    "spmd_types",
    "accelerate",
    "transformers",
    "lightning",
    "pytorch_lightning",
)


class _AfterTorch:
    """A finder that turns isoshard on at the end of the import that has brought in torch."""

    is_inside = False

    def find_spec(self, name: str, *_: object) -> Any:
        if self.is_inside or name.partition(".")[0] not in _LIBRARIES:
            return None
        spec = self._inside(importlib.util.find_spec, name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_turn_on(module: object) -> None:
                is_outermost = not self.is_inside  # The spec may have been found long before.
                self._inside(execute, module)
                if is_outermost and "torch" in sys.modules and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    importlib.import_module("isoshard._tools.cli.running").turn_on()

            spec.loader.exec_module = execute_and_turn_on
        return spec

    def _inside(self, function: Any, argument: object) -> Any:
        before, self.is_inside = self.is_inside, True
        try:
            return function(argument)
        finally:
            self.is_inside = before


if os.environ.get("ISOSHARD_RUN_PYTHON") == sys.prefix + sys.version:
    sys.meta_path.insert(0, _AfterTorch())

# This file hides any other of its name, which must still run.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_own = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__) is None:
    sys.modules[__name__] = _own
else:
    importlib.import_module(__name__)
