"""What `from_pretrained` and `save_pretrained` know of a model's weights, through transformers' private names."""

import contextlib
import copy
import importlib
import importlib.util
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def is_transformer(module: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def initialise(owner: Any, module: nn.Module) -> None:
    """`owner` is the innermost transformers model around the module."""
    owner._init_weights(module)


def from_config(kind: Any, options: dict[str, Any], dtype: torch.dtype) -> Any:
    """`options` are as in a `config.json`, which has a form of its own for an infinite number."""
    decode = getattr(kind.config_class, "_decode_special_floats", dict)
    return kind._from_config(kind.config_class.from_dict(decode(options)), dtype=dtype)


@contextlib.contextmanager
def refusing_remote_code() -> Iterator[None]:
    """Transformers would ask at the terminal whether to run the code of a model that a configuration names."""
    module: Any = importlib.import_module("transformers.dynamic_module_utils")
    seconds_to_answer, module.TIME_OUT_REMOTE_CODE = module.TIME_OUT_REMOTE_CODE, 0
    try:
        yield
    finally:
        module.TIME_OUT_REMOTE_CODE = seconds_to_answer


def keeps_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether `from_pretrained` leaves that tensor in fp32 when it is asked for `dtype`."""
    plan = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else {}
    return _matches((pattern.replace("*", ".*") for pattern in plan), name)


def unsaved_names(model: Any) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())


def in_saved_form(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    if importlib.util.find_spec("transformers.core_model_loading") is None:
        return state
    return dict(importlib.import_module("transformers.core_model_loading").revert_weight_conversion(model, state))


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
        self._transforms = transforms
        self._renamings = [each for each in transforms if not hasattr(each, "operations")]
        self._converters = [each for each in transforms if hasattr(each, "operations")]

    def rename(self, key: str) -> tuple[str, str | None]:
        """Also gives the kind of input that the tensor is, if it goes into a fusion."""
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        renamed = (converter.rename_source_key(key) for converter in self._converters)
        return next((result for result in renamed if result[1] is not None), (key, None))

    def note_loaded(self, keys: Iterable[str]) -> None:
        """As after `from_pretrained`, a save then undoes just the conversions that those files needed."""
        for key in keys:
            self.rename(key)
        if all(hasattr(each, "was_used") for each in self._transforms):
            self._model._weight_conversions = [each for each in self._transforms if each.was_used()]

    def fusion(self, name: str, pattern: str) -> Fusion:
        converter = next(each for each in reversed(self._converters) if pattern in each.source_patterns)
        return Fusion(converter, name, self._model)
