"""`load_pretrained`."""

import inspect
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from ..._checkpoints import names
from ..._checkpoints.regions import Region, Regions, narrowed
from ..._torch.internals import (
    child_slots,
    convert_tensors,
    is_wrapper,
    local_of,
    own_reset,
    tensor_slots,
    twin_of,
    unsaved_buffers,
)
from ..._training import seeds
from ..._training.seeds import mix
from ..._wrap.parameters.buffers import is_uninitialised
from ..._wrap.parameters.slots import plain_name
from ..._wrap.parameters.subclasses import holds_packed_bits
from ..._wrap.parameters.unset import is_marked, mark
from ..._wrap.runtime.model import named_units
from ..._wrap.runtime.ranks import Ranks, start_task
from . import hub, matching, transformers_weights
from .adapters import Adapters
from .files import Box, Files, Source


class Loaded(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_pretrained(
    model: nn.Module,
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    strict: bool = True,
    seed: int = 0,
) -> Loaded:
    """Fills a wrapped model from safetensors, in a folder or on the Hugging Face hub. Call it on every rank.

    The model may be on the meta device, and may have PEFT adapters. Each rank reads only its own shards. Unless
    `strict` is false, a weight that the files lack is an error, and so is one of theirs that the model's layers lack.
    Tensors with no values are drawn from `seed`.
    """
    model, name = names.unwrapped(model), os.fspath(name_or_folder)
    ranks = Ranks.holding(model, "load_pretrained")
    if len(given := set(ranks.each(lambda: (name, revision, operator.index(seed))))) > 1:
        raise RuntimeError(f"isoshard: load_pretrained got {sorted(given, key=repr)}. Give every rank the same.")
    plan = _Plan(model, strict, seed, is_part=not ranks.are_whole_job)
    path = _found_by_all(ranks, name, revision)
    try:
        ranks.each(lambda: plan.check(path))
        ranks.each(lambda: plan.carry_out(is_shown=ranks.in_job[ranks.rank] == 0))
    finally:
        matching.converted_whole.cache_clear()
    plan.note_source(os.path.abspath(path) if Path(name).expanduser().exists() else name)
    problems = "lacks '{}', which is left untrained", "has '{}', which the model lacks"
    for keys, problem in zip(plan.loaded, problems, strict=True):
        if keys and ranks.rank == 0:
            more = f", and {len(keys) - 1} more like it" if len(keys) > 1 else ""
            warnings.warn(f"isoshard: {name} {problem.format(keys[0])}{more}.", stacklevel=2)
    return plan.loaded


def _found_by_all(ranks: Ranks, name: str, revision: str | None) -> Path:
    """Rank 0 goes first, so that a shared cache is filled once and all get one commit. A download may take hours."""
    first = ranks.wait_for(start_task(lambda: None if ranks.rank else hub.find(name, revision)))[0]
    is_local = first == Path(name).expanduser()
    if is_local and revision is not None:
        raise RuntimeError(f"isoshard: {name} is a folder, so it has no revision. Leave that out.")
    files = ranks.first(lambda: [first] if is_local else list(first.rglob("*")))

    def find_own() -> Any:
        if all(map(Path.exists, files)):  # The hub limits requests, and there may be thousands of ranks.
            return first
        if is_local:
            raise RuntimeError(f"there is no {name} on this host. Put it on storage that all ranks share.")
        return hub.find(name, first.name)

    return ranks.wait_for(start_task(find_own))[ranks.rank]  # type: ignore[no-any-return]


class _Slot(NamedTuple):
    path: str  # In the module tree.
    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return tensor_slots(self.module, self.attribute)[self.attribute]  # type: ignore[no-any-return]


@dataclass
class _Target:
    """A parameter or a buffer, in all the places that it is tied to."""

    slots: list[_Slot] = field(default_factory=list)
    base_names: list[str] = field(default_factory=list)  # Without PEFT's wrapping. An adapter's tensor has none.
    source: Source | None = None
    is_widened: bool = False  # To fp32, from the 16 bits that the model was built with.
    own_values: list[Tensor] | None = None  # For each region, if it has no source.


class _Plan:
    def __init__(self, model: nn.Module, strict: bool, seed: int, is_part: bool) -> None:
        self._model, self._strict, self._seed, self._is_part = model, strict, seed, is_part
        self._regions = Regions()

    def check(self, path: Path) -> None:
        """It finds all that does not fit, and changes nothing."""
        self._units = list(named_units(self._model))
        for unit in self._units:
            unit.core.release()
        self._adapters = adapters = Adapters(self._model)
        adapters.require_independent_of_base()
        self._files = files = Files(path)
        if (config := files.folder / hub.CONFIG).exists() and hub.read_json(config).get("quantization_config"):
            raise RuntimeError(f"{files.folder} holds a quantized model. Load it with from_pretrained, and wrap that.")
        self._generation_config, file = None, files.folder / hub.GENERATION_CONFIG
        if transformers_weights.has_default_generation_config(adapters.base) and file.exists():
            self._generation_config = adapters.base.generation_config.from_dict(hub.read_json(file))
        self._twin = _meta_twin(self._model)
        base = Adapters(self._twin).base
        self._targets = _targets_of(self._model, adapters)
        ties = transformers_weights.ties_of(base)
        wanted = {*(name for target in self._targets for name in target.base_names), *ties, *ties.values()}
        sources = matching.match(files.sources, base, wanted)

        missing = []
        for target in self._targets:
            own = target.base_names
            target.is_widened = _is_kept_in_fp32(base, own, target.slots[0].tensor)
            is_saved = target.slots[0].attribute not in unsaved_buffers(target.slots[0].module)
            # A pipeline's last stage has only one of two tied names.
            tied = [other for name in own for pair in ties.items() if name in pair for other in pair]
            found = [name for name in own if name in sources] or [name for name in tied if name in sources][:1]
            if is_saved and found:
                self._give_source(target, {name: sources[name] for name in found})
            elif is_saved and own and not transformers_weights.may_be_missing(base, own[0]):
                missing.append(plain_name(target.slots[0].path))
        if missing and (self._strict or not any(target.source for target in self._targets)):
            raise RuntimeError(
                f"{path} lacks '{missing[0]}'{f' and {len(missing) - 1} more' if len(missing) > 1 else ''}. Build the "
                "model that it is for. If only a new head is missing, pass strict=False."
            )
        unused = [] if self._is_part else sorted(sources.keys() - wanted)
        self.loaded = Loaded(missing, [key for key in unused if not transformers_weights.may_be_unexpected(base, key)])
        if self._strict and (missed := matching.missed_by(base, {k: sources[k] for k in self.loaded.unexpected_keys})):
            raise RuntimeError(
                f"{path} has '{missed[0]}'{f' and {len(missed) - 1} more' if len(missed) > 1 else ''}, which the model "
                "lacks. Build the model that it is for. To leave them out, pass strict=False."
            )
        for target in self._targets:
            if target.source is None and is_uninitialised(*target.slots[0][1:]):
                self._give_first_values(target)

    def _give_source(self, target: _Target, found: dict[str, Source]) -> None:
        tensor, folder = target.slots[0].tensor, self._files.folder
        (first, target.source), *others = found.items()
        if holds_packed_bits(tensor) or (is_wrapper(local_of(tensor)) and not tensor.requires_grad):
            raise RuntimeError(
                f"'{first}' is quantized. Load the model with from_pretrained, quantize it, and wrap it."
            )
        for name, source in found.items():
            if source.shape != tensor.shape:
                raise RuntimeError(
                    f"'{name}' has shape {list(tensor.shape)} in the model and {list(source.shape)} in {folder}. Build "
                    "the model that the files are for. Resize a table afterwards, in full_parameters."
                )
            if _kind_of(source.dtype) != _kind_of(tensor.dtype):
                raise RuntimeError(
                    f"'{name}' is {tensor.dtype} in the model and {source.dtype} in {folder}, which a cast would "
                    "spoil. Load a quantized model with from_pretrained, and wrap that."
                )
        for name, other in others:
            for region in self._regions.of(name, tensor):
                for box, _ in self._blocks_of(region, other):
                    a, b = target.source.read(box), other.read(box)
                    if not (torch.equal(a, b.to(a.dtype)) or torch.equal(a.to(b.dtype), b)):
                        raise RuntimeError(
                            f"the model ties '{first}' to '{name}', and they differ in {folder}. Before "
                            f"wrapping, give '{name}' an nn.Parameter of its own."
                        )

    def _give_first_values(self, target: _Target) -> None:
        slot, base_names = target.slots[0], target.base_names
        seed = mix(self._seed, next(iter(base_names), plain_name(slot.path)))
        values = _first_values(self._twin, slot.path, None if base_names else self._adapters, seed)
        if values is None:
            raise RuntimeError(
                f"'{plain_name(slot.path)}' has no values, no file holds it, and nothing initialises it. Give its "
                "module a reset_parameters method, or make it off the meta device."
            )
        regions = self._regions.of(slot.path, slot.tensor)
        target.own_values = [narrowed(values, each.chunk.offsets, each.chunk.sizes).clone() for each in regions]

    def _blocks_of(self, region: Region, source: Source) -> Iterator[tuple[Box, Box]]:
        """Each as a part of the whole tensor, and of the region."""
        offsets, sizes = region.chunk.offsets, region.chunk.sizes
        if not sizes:
            yield (), ()
        elif sizes.numel():
            rest = [slice(offset, offset + size) for offset, size in zip(offsets[1:], sizes[1:], strict=True)]
            rows = max(1, self._files.block_bytes // (source.bytes // source.shape[0]))
            for start in range(0, sizes[0], rows):
                end = min(start + rows, sizes[0])
                yield (slice(offsets[0] + start, offsets[0] + end), *rest), (slice(start, end),)

    @torch.no_grad()
    def carry_out(self, is_shown: bool) -> None:
        self._materialise()
        filled = [target for target in self._targets if target.source or target.own_values]
        total = sum(local_of(target.slots[0].tensor).numel() for target in filled)
        options = {"unit": " weights", "unit_scale": True, "delay": 1, "disable": not is_shown}
        with tqdm(desc="Loading this rank's shards", total=total, **options) as progress:  # type: ignore[call-overload]
            for target in filled:
                tensor = target.slots[0].tensor
                for place, region in enumerate(self._regions.of(target.slots[0].path, tensor)):
                    self._fill(region, target, place)
                torch.autograd.graph.increment_version(tensor)
                progress.update(local_of(tensor).numel())
        for unit in self._units:
            unit.core.note_loaded()

    def _fill(self, region: Region, target: _Target, place: int) -> None:
        shard = region.values.detach()
        plain = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device) if is_wrapper(shard) else shard
        if target.own_values:
            plain.copy_(target.own_values[place])
        for box, own_box in self._blocks_of(region, target.source) if target.source else ():
            plain[own_box].copy_(target.source.read(box))  # type: ignore[union-attr]
        if plain is not shard:
            shard.copy_(plain)

    def _materialise(self) -> None:
        narrow = [target.slots[0].tensor for target in self._targets if target.is_widened]
        narrow += [tensor.grad for tensor in narrow if tensor.grad is not None]
        widened = set(map(id, narrow))
        if not widened and not any(target.slots[0].tensor.is_meta for target in self._targets):
            return
        cut = self._units[0].placing.cut if self._units else None

        def give_memory(tensor: Tensor) -> Tensor:
            is_stored = isinstance(tensor, DTensor | nn.Parameter)
            device = torch.get_default_device() if cut is None else cut.device if is_stored else cut.compute_device
            dtype = torch.float32 if id(tensor) in widened else tensor.dtype
            return torch.empty_like(tensor, dtype=dtype, device=device) if tensor.is_meta else tensor.to(dtype)

        convert_tensors(self._model, give_memory)
        for first, *others in (target.slots for target in self._targets):
            for slot in others:  # Outside a unit, each place has been given a tensor of its own.
                tensor_slots(slot.module, slot.attribute)[slot.attribute] = first.tensor
        for unit in self._units:
            unit.take_parameters()

    def note_source(self, source: str) -> None:
        """As `from_pretrained` does. An export finds the tokenizer by it."""
        base = self._adapters.base
        if transformers_weights.is_transformer(base):
            base.name_or_path = base.config.name_or_path = source
        if self._generation_config is not None:
            base.generation_config = self._generation_config
        for config in self._adapters.configs.values():
            config.base_model_name_or_path = source


def _targets_of(model: nn.Module, adapters: Adapters) -> list[_Target]:
    targets: dict[int, _Target] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for named in (module.named_parameters, module.named_buffers):
            for attribute, tensor in named(recurse=False, remove_duplicate=False):
                slot = _Slot(f"{path}.{attribute}".removeprefix("."), module, attribute)
                (target := targets.setdefault(id(tensor), _Target())).slots.append(slot)
                if (name := adapters.base_name(plain_name(slot.path))) and name not in target.base_names:
                    target.base_names.append(name)
    return list(targets.values())


def _is_kept_in_fp32(base: nn.Module, names: list[str], tensor: Tensor) -> bool:
    """Some weights, such as a router's bias, do not survive 16 bits. The outermost transformers model knows which."""
    if not names or tensor.dtype not in (torch.float16, torch.bfloat16) or is_wrapper(local_of(tensor)):
        return False
    owner: Any = base
    steps = names[0].split(".")
    while owner is not None and len(steps) > 1 and not transformers_weights.is_transformer(owner):
        owner = child_slots(owner).get(steps.pop(0))
    return transformers_weights.keeps_fp32(owner, ".".join(steps), tensor.dtype)


def _kind_of(dtype: torch.dtype) -> object:
    """Casts within a kind keep the meaning. One byte of floating point needs its scale."""
    return (dtype.itemsize > 1 or dtype) if dtype.is_floating_point else dtype.is_complex and dtype


def _meta_twin(model: nn.Module) -> nn.Module:
    """Initialisers run on this twin, where they can spoil no weight. Its modules' classes are the unwrapped ones."""
    return twin_of(
        model,
        lambda module: getattr(module, "_isoshard_plain_class", type(module)),
        lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"),
    )


def _first_values(twin: nn.Module, name: str, adapters: Adapters | None, seed: int) -> Tensor | None:
    """Makes a tensor that no file holds: a rotary table, an adapter, a new head. `None` if nothing initialises it.

    `adapters` is given for a tensor of theirs.
    """
    *path, attribute = name.split(".")
    modules = [twin]
    for step in path:
        modules.append(child_slots(modules[-1])[step])  # type: ignore[arg-type]
    slots = tensor_slots(modules[-1], attribute)
    # One table may be computed from another of its module's.
    unsaved = unsaved_buffers(modules[-1])
    together = unsaved if attribute in unsaved else [attribute]
    blanks = {own: slots[own] for own in together if slots.get(own) is not None}
    try:
        for initialise in _initialisers(modules, adapters):
            for own, blank in blanks.items():
                mark(values := torch.empty(blank.shape, dtype=blank.dtype, device="cpu"))
                slots[own] = nn.Parameter(values, False) if isinstance(blank, nn.Parameter) else values
            with seeds.seeded(seed, on_host_only=True), torch.no_grad(), torch.device("cpu"):
                initialise()
            if not slots[attribute].is_meta and not is_marked(slots[attribute], was_converted=True):
                return slots[attribute].detach()  # type: ignore[no-any-return]
    finally:
        slots.update(blanks)
    return None


def _initialisers(modules: list[Any], adapters: Adapters | None) -> Iterator[Callable[[], object]]:
    """From the tensor's own module outwards."""
    for depth, module in reversed(list(enumerate(modules))):
        if adapters is not None:
            yield lambda: adapters.start(module)  # noqa: B023
            continue
        owner = next(filter(transformers_weights.is_transformer, reversed(modules[: depth + 1])), None)
        if owner is not None:
            yield lambda: transformers_weights.initialise(owner, module)  # noqa: B023
        for method in (own_reset(module), None if owner else getattr(module, "init_weights", None)):
            if callable(method) and _takes_no_argument(method):
                yield method


def _takes_no_argument(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True
