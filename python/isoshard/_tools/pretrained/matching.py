"""Pairs the names in the files with the model's, as `from_pretrained` does."""

import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.internals import child_slots
from ..._wrap.parameters.slots import plain_name
from .files import Box, Source
from .transformers_weights import Conversions, Fusion, is_transformer


def match(stored: dict[str, Source], model: Any, wanted: Collection[str]) -> dict[str, Source]:
    """The files' tensors under the model's names. `model` is plain, and has no PEFT wrapper."""
    stored = {plain_name(key): source for key, source in stored.items()}
    if all(key.startswith("module.") and key not in wanted for key in stored):
        stored = {key.removeprefix("module."): source for key, source in stored.items()}
    conversions, prefix = Conversions(model), f"{getattr(model, 'base_model_prefix', '')}."

    def fitted(name: str) -> str:
        """Files are saved with or without the model's head."""
        return next((each for each in (name, prefix + name, name.removeprefix(prefix)) if each in wanted), name)

    sources: dict[str, Source] = {}
    fused: dict[str, dict[str, list[Source]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=in_natural_order):
        name, pattern = conversions.rename(key)
        if fitted(name) not in wanted:
            sources[fitted(key)] = stored[key]
        elif pattern is None:
            sources[fitted(name)] = stored[key]
        else:
            fused[fitted(name)][pattern].append(stored[key])
    for name, inputs in fused.items():
        sources |= _outputs_of(conversions.fusion(name, next(iter(inputs))), inputs)
    return sources


def missed_by(model: Any, unplaced: dict[str, Source]) -> list[str]:
    """Those of the tensors that it has no place for, and without which it computes something else.

    A transformers model may do without a whole head or tower, but not without a block, a part of one, or a bias.
    """
    if not is_transformer(model):
        return list(unplaced)
    conversions, prefix = Conversions(model), f"{model.base_model_prefix}."
    # DeepSeek's files, and others, have layers after the last that only draft tokens for speculative decoding.
    text = model.config.get_text_config()
    extra = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None)
    drafting = range(text.num_hidden_layers, text.num_hidden_layers + extra) if extra else ()

    def is_missed(key: str, source: Source) -> bool:
        # Older releases saved positions and causal masks.
        if not source.dtype.is_floating_point or key.endswith(".masked_bias") or source.shape[:2] == (1, 1):
            return False
        if any(f".layers.{number}." in f".{key}" for number in drafting):
            return False
        name = conversions.rename(key)[0]
        return any(_lies_in_a_layer(model, each) for each in (name, prefix + name, name.removeprefix(prefix)))

    return [key for key, source in unplaced.items() if is_missed(key, source)]


def _lies_in_a_layer(module: nn.Module, name: str) -> bool:
    *path, attribute = name.split(".")
    for step in path:
        if isinstance(module, nn.ModuleList | nn.Sequential):
            return True
        if (child := child_slots(module).get(step)) is None:
            return False
        module = child
    return attribute in ("weight", "bias") and not isinstance(module, nn.Identity)


def in_natural_order(key: str) -> list[tuple[int, str]]:
    """Expert 10 comes after expert 9."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]


def _outputs_of(fusion: Fusion, inputs: dict[str, list[Source]]) -> dict[str, Source]:
    def read(name: str, box: Box) -> Tensor:
        if not fusion.stacks_rows:
            return converted_whole(convert)[name][box]
        return convert(box[0])[name][(slice(None), *box[1:])]

    def convert(rows: slice = slice(None)) -> dict[str, Tensor]:
        return fusion.apply({pattern: [each.whole() for each in sources[rows]] for pattern, sources in inputs.items()})

    blanks = {p: [torch.empty(s.shape, dtype=s.dtype, device="meta") for s in sources] for p, sources in inputs.items()}
    outputs = fusion.apply(blanks)
    return {name: Source(blank.shape, blank.dtype, functools.partial(read, name)) for name, blank in outputs.items()}


@functools.lru_cache(maxsize=1)
def converted_whole(convert: Any) -> dict[str, Tensor]:
    """A tensor is read in many blocks."""
    return convert()  # type: ignore[no-any-return]
