"""Rebuilds a checkpoint's PEFT model on the meta device, so that PEFT itself can save or merge its adapters."""

import os
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..._checkpoints.origin import Origin
from ..._torch.internals import tensor_slots
from . import matching, skeletons
from .adapters import Adapters
from .files import Files, Source
from .hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from .transformers_weights import ties_of

_PREFIX = "base_model.model."
# What PEFT adds to a model's names.
_ADAPTED = re.compile(r"^base_model\.model\.|^prompt_encoder\.\w+\.embedding\.|\.base_layer\.|\.lora_\w+\.default\b")
# PiSSA and its like would start from the base's weights, which are not there, and a prompt from files that it names.
_PLAIN_START = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM", "tokenizer_kwargs": None}


def adapted_name(names: list[str]) -> str | None:
    return next(filter(_ADAPTED.search, names), None)


class Rebuilt:
    def __init__(self, tensors: dict[str, Source], config: dict[str, Any], origin: Origin) -> None:
        import peft

        kind = skeletons.class_named(origin.architecture) or skeletons.class_for(config)
        if kind is None:
            raise RuntimeError(
                "the class of the base model is not one of transformers'. Build the PEFT model in one process, fill "
                "it with isoshard.load, and call its save_pretrained, or merge_and_unload first."
            )
        if strange := [name for name in origin.adapters if "/" in name]:  # PEFT saves each in a folder of its name.
            raise RuntimeError(f"an adapter's name is the path {strange[0]!r}. Rename it, and save again.")
        self._origin = origin
        self._model: Any = skeletons.build(kind, config, tensors=len(tensors))
        # Adapters that were put into a transformers model have no wrapper.
        is_wrapped = any(name.startswith("base_model.") for name in tensors)
        self._prefix = "" if is_wrapped else _PREFIX
        self._tensors = {self._prefix + name: source for name, source in tensors.items()}
        with skeletons.building():
            for place, (name, saved) in enumerate(origin.adapters.items()):
                start = {key: value for key, value in _PLAIN_START.items() if key in saved}
                own = peft.PeftConfig.from_peft_type(
                    **skeletons.without_code(saved) | start | {"inference_mode": False}
                )
                if place:
                    self._model.add_adapter(name, own, low_cpu_mem_usage=True)
                else:
                    self._model = peft.get_peft_model(self._model, own, name, low_cpu_mem_usage=True)
                for key in (*start, "base_model_name_or_path"):
                    setattr(own, key, saved.get(key) or (origin.source if key not in start else saved[key]))
        positions = getattr(self._model, "prompt_tokens", {})  # A learnt prompt's, which no checkpoint has.
        positions.update({name: torch.arange(len(blank)) for name, blank in positions.items()})
        self._adapters = Adapters(self._model)
        self._fill_adapters(peft)

    def _fill_adapters(self, peft: Any) -> None:
        def is_in_adapter(name: str) -> bool:
            return not self._origin.adapters.keys().isdisjoint(name.split("."))

        state = self._model.state_dict(keep_vars=True)
        self._changed = [self._prefix + name for name in self._origin.trained]
        if not any(map(is_in_adapter, self._tensors)):  # A trainer has saved the adapter alone, as PEFT names it.
            names = {id(tensor): name for name, tensor in state.items()}
            in_file = peft.get_peft_model_state_dict(self._model, state, self._model.active_adapter, False, False)
            self._tensors = {names.get(id(in_file.get(key)), key): source for key, source in self._tensors.items()}
            self._changed = list(self._tensors)
        for name, blank in state.items():
            if name in self._tensors and (is_in_adapter(name) or blank.requires_grad):
                self._put(name, self._tensors[name].whole())
        state = self._model.state_dict()
        if lacking := [name for name in state if is_in_adapter(name) and state[name].is_meta]:
            raise RuntimeError(
                f"the checkpoint lacks the adapter's '{lacking[0]}'. Give the {ADAPTER_CONFIG} of that run."
            )
        unplaced = [name for name in self._tensors if name not in state]
        if surplus := [name for name in unplaced if is_in_adapter(name) or name in self._changed]:
            raise RuntimeError(f"the adapter has no place for '{surplus[0]}'. Give the {ADAPTER_CONFIG} of that run.")

    def _put(self, name: str, values: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        slots = tensor_slots(self._model.get_submodule(path), attribute)
        if values.shape != slots[attribute].shape:
            raise RuntimeError(
                f"'{name}' has shape {list(values.shape)} in the checkpoint, and {list(slots[attribute].shape)} by the "
                f"configuration. Give the base model and the {ADAPTER_CONFIG} of that run."
            )
        slots[attribute] = nn.Parameter(values, False) if isinstance(slots[attribute], nn.Parameter) else values

    def save_adapters(self, folder: Path, dtype: torch.dtype | None, is_resized: bool) -> dict[str, Tensor]:
        """Returns what the first adapter's file holds. With it go the base's weights that are not the original's."""
        self._model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # An empty form.
        changed = list(self._changed)
        base = self._adapters.base
        tables = [base.get_input_embeddings(), base.get_output_embeddings()] if is_resized else []
        changed += [f"{name}.{own}" for name, m in self._model.named_modules() if m in tables for own in m.state_dict()]
        own_names = self._origin.adapters.keys()
        changed = [name for name in changed if name in self._tensors and own_names.isdisjoint(name.split("."))]
        written = []
        for file in sorted(folder.rglob(ADAPTER_WEIGHTS), key=lambda file: len(file.parts)):
            values = load_file(file) | {name: self._tensors[name].whole() for name in changed}
            values = {
                n: v.to(dtype if dtype and v.is_floating_point() else v.dtype, copy=True) for n, v in values.items()
            }
            file.unlink()
            save_file(values, file, metadata={"format": "pt"})
            written.append(values)
        return written[0]

    def merged(self, scratch: Path, base_files: Callable[[], Files]) -> dict[str, Source]:
        """Weights that the checkpoint lacks, or has only as bitsandbytes' codes, come from the base model's files."""
        if self._model.active_peft_config.is_prompt_learning:
            raise RuntimeError("a learnt prompt cannot be merged into weights. Export it without --merge.")
        blanks = [name for name, tensor in self._model.state_dict().items() if tensor.is_meta]
        sources = {name: self._tensors[name] for name in blanks if name in self._tensors}
        sources = {name: source for name, source in sources.items() if f"{name}.absmax" not in self._tensors}
        if lacking := {name: self._adapters.base_name(name) or name for name in blanks if name not in sources}:
            ties = ties_of(self._adapters.base)
            found = matching.match(base_files().sources, self._adapters.base, {*lacking.values(), *ties.values()})
            for name, in_base in lacking.items():
                if (source := found.get(in_base) or found.get(ties.get(in_base, ""))) is None:
                    raise RuntimeError(f"neither the checkpoint nor the base model has '{in_base}'. Check --base.")
                sources[name] = source
        # Tied weights are read apart, since an adapter may change only one of them.
        for name, source in sources.items():
            self._put(name, _on_disk(source.whole(), scratch))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = self._model.merge_and_unload().state_dict()
        return {name: Source(tensor.shape, tensor.dtype, tensor.__getitem__) for name, tensor in state.items()}


def _on_disk(values: Tensor, folder: Path) -> Tensor:
    """PEFT merges a whole model at once, in place. The system can page these out, so it need not fit in memory."""
    if not values.numel():
        return values
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, values.nbytes)  # Otherwise a full disk would be a crash.
        mapped = torch.from_file(file.name, shared=True, size=values.numel(), dtype=values.dtype)
    return mapped.view(values.shape).copy_(values)
