"""What a PEFT wrapper does to a model's names, and how its adapters start."""

import re
from typing import Any

from torch import nn

from ..._checkpoints.origin import base_of
from ..._wrap.parameters.slots import plain_name

_WRAPPING = re.compile(r"(?<=\.)(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


class Adapters:
    """A model without PEFT has none."""

    def __init__(self, model: Any) -> None:
        self.base = base_of(model)
        self.configs = getattr(model, "peft_config", None) or {}
        path = next(name for name, module in model.named_modules() if module is self.base)
        self._prefix = f"{plain_name(path)}." if path else ""

    def base_name(self, name: str) -> str | None:
        """`None` for an adapter's own tensor. A module that PEFT has copied to train it has the original's names."""
        if not self.configs:
            return name
        inner = _WRAPPING.sub("", name.removeprefix(self._prefix))
        is_base = name.startswith(self._prefix) and self.configs.keys().isdisjoint(inner.split("."))
        return inner if is_base else None

    def require_independent_of_base(self) -> None:
        for config in self.configs.values():
            method = getattr(config, "init_lora_weights", True)
            is_derived = isinstance(method, str) and method.lower() not in ("gaussian", "orthogonal")
            if is_derived or getattr(config, "use_dora", False):
                option = f"init_lora_weights={method!r}" if is_derived else "use_dora"
                raise RuntimeError(
                    f"PEFT works out adapters with {option} from the base's weights, which were not loaded then. "
                    "Build the base with from_pretrained instead."
                )

    def start(self, layer: nn.Module) -> None:
        """As LoRA does. Any other method's tensors are left as they are."""
        for name, config in self.configs.items() if hasattr(layer, "reset_lora_parameters") else ():
            if (method := getattr(config, "init_lora_weights", None)) in (True, "gaussian"):
                layer.reset_lora_parameters(name, method)  # type: ignore[operator]
