"""What `from_pretrained` knows of a model's weights, through names that transformers keeps to itself."""

import copy
import importlib
import importlib.util
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def is_transformer(module: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def initialise(owner: Any, module: nn.Module) -> None:
    """`owner` is the innermost transformers model around the module."""
    owner._init_weights(module)


def ties_of(model: Any) -> dict[str, str]:
    """From each name that is filled in to the one that is read."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def may_be_missing(model: Any, name: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return _matches([*patterns, r"\bnum_batches_tracked$"], name)


def may_be_unexpected(model: Any, name: str) -> bool:
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return _matches([*patterns, r"rotary_emb\.inv_freq$", r"\bposition_ids$"], name)


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def has_default_generation_config(model: Any) -> bool:
    return bool(getattr(getattr(model, "generation_config", None), "_from_model_config", False))


class Fusion:
    """Makes parameters from several tensors in the files, as a layer's experts are stacked into one."""

    def __init__(self, converter: Any, name: str, model: Any) -> None:
        self._converter, self._name, self._model = converter, name, model
        steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
        self.stacks_rows = steps[0] == ("MergeModulelist", 0) and all(
            kind == "Concatenate" and dim for kind, dim in steps[1:]
        )
        """Whether row n of the result needs only the n-th tensor of each kind."""

    def apply(self, inputs: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        try:
            for pattern, tensors in inputs.items():
                for tensor in tensors:
                    converter.add_tensor(self._name, self._name, pattern, tensor)
            outputs = converter.convert(self._name, model=self._model, config=self._model.config)
        except Exception as error:
            raise RuntimeError(
                f"transformers cannot make '{self._name}' from the files ({error}). Build the model that they are for."
            ) from error
        return {name: value[0] if isinstance(value, list) else value for name, value in outputs.items()}


class Conversions:
    """From release 5, many models name and lay out their parameters otherwise than their files do."""

    def __init__(self, model: Any) -> None:
        self._model = model
        transforms = []
        if is_transformer(model) and importlib.util.find_spec("transformers.conversion_mapping"):
            transforms = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if not hasattr(each, "operations")]
        self._converters = [each for each in transforms if hasattr(each, "operations")]

    def rename(self, key: str) -> tuple[str, str | None]:
        """Also gives the kind of input that the tensor is, if it goes into a fusion."""
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        renamed = (converter.rename_source_key(key) for converter in self._converters)
        return next((result for result in renamed if result[1] is not None), (key, None))

    def fusion(self, name: str, pattern: str) -> Fusion:
        converter = next(each for each in reversed(self._converters) if pattern in each.source_patterns)
        return Fusion(converter, name, self._model)
