"""Writes a checkpoint's model as safetensors, laid out as `transformers` or PEFT expects."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..._checkpoints.reader import Reader
from ..._checkpoints.storage.locations import Location, Remote, locate, names_in
from ..._wrap.runtime.ranks import Ranks
from . import hub, matching, merging, saved_form, transformers_weights
from .files import Files
from .stored import TRAINERS_MODEL, WEIGHT_FILES, Stored, is_checkpoint, model_within

# Loaders also take these for a folder's model: other formats, and variants such as `model.fp16.safetensors`.
_OTHER_WEIGHT_FILES = re.compile(
    r"((pytorch|adapter|tf|flax)_)?model([.-].+)?\.(bin|h5|msgpack|safetensors)(\.index.*)?"
)


@dataclass
class Exported:
    files: list[str] = field(default_factory=list)
    tensors: int = 0
    bytes: int = 0
    skipped: list[str] = field(default_factory=list)  # State that is not a tensor, which safetensors cannot hold.
    notes: list[str] = field(default_factory=list)  # What the user has yet to do.


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None
    shard_bytes: int
    merge: bool
    base: str | None  # Where the configuration, the tokenizer and frozen weights are, if not where the checkpoint says.


def export(checkpoint: str, output: str, options: Options, report: Callable[[str], None]) -> Exported:
    """`output` is a folder, or one `.safetensors` file. Memory stays near the size of one output file."""
    if isinstance(target := locate(output), Remote):
        raise RuntimeError(f"isoshard: {output} is a URL. Export to a folder, and upload that.")
    given = locate(checkpoint)
    found = model_within(given)
    names = [found.name, *names_in(found)]
    if isinstance(found, Path) and not is_checkpoint(found) and any(map(WEIGHT_FILES.fullmatch, names)):
        # A trainer that has gathered the weights saves them as safetensors.
        return _Export(
            Stored(found, Files(found).sources, has_file_names=True), given, target, options, report
        ).carry_out()
    with Reader(found, Ranks()) as reader:
        return _Export(Stored.in_checkpoint(reader), given, target, options, report).carry_out()


class _Export:
    def __init__(
        self, model: Stored, given: Location, output: Path, options: Options, report: Callable[[str], None]
    ) -> None:
        self._stored, self._path, self._options, self._report = model, model.path, options, report
        self._one_file = output.name if output.suffix == ".safetensors" else None
        self._folder = output.parent if self._one_file else output
        self._tensors, self._config, self._origin = model.tensors, model.config, model.origin
        self._done = Exported(skipped=model.skipped)
        self._base_path: Path | None = None
        # A trainer may have left the model's other files beside its checkpoint.
        self._side_folders = [given if given.is_dir() else given.parent] if isinstance(given, Path) else []
        if not self._origin.adapters and (file := self._side_file(hub.ADAPTER_CONFIG)):
            self._origin.adapters = {"default": hub.read_json(file)}
        bases = (adapter.get("base_model_name_or_path") for adapter in self._origin.adapters.values())
        self._base = self._origin.source = options.base or self._origin.source or next(bases, None)

    def _side_file(self, name: str) -> Path | None:
        return next((folder / name for folder in self._side_folders if (folder / name).is_file()), None)

    def _find_base(self) -> None:
        if self._base is not None:
            try:
                self._base_path = found = hub.find(self._base, with_weights=False)
                self._side_folders.append(found if found.is_dir() else found.parent)
            except RuntimeError as error:
                if self._options.base:
                    raise
                self._done.notes.append(f"The base model was not found: {error}")
        if self._config is None and (file := self._side_file(hub.CONFIG)):
            self._config = self._stored.config = hub.read_json(file)

    def carry_out(self) -> Exported:
        self._require_free()
        self._find_base()
        adapted = merging.adapted_name(list(self._tensors))
        if self._options.merge and not adapted:
            raise RuntimeError(f"isoshard: {self._path} has no adapter to merge. Leave out --merge.")
        rebuilt = self._rebuilt(adapted) if adapted else None
        with self._scratch() as scratch:
            if rebuilt is not None and not self._options.merge:
                written = rebuilt.save_adapters(scratch, self._options.dtype, self._is_resized())
                self._done.tensors, self._done.bytes = len(written), sum(tensor.nbytes for tensor in written.values())
            else:
                if rebuilt is not None:
                    self._tensors = rebuilt.merged(scratch.parent, self._base_files)
                    self._stored.has_file_names = False
                self._write_model(scratch)
            if not self._one_file:
                self._copy_tokenizer(scratch)
                self._copy_custom_code(scratch)
        return self._done

    def _require_free(self) -> None:
        """`transformers` would prefer an old `model.safetensors` to a new index, and an adapter to both."""
        for name in names_in(self._folder):
            has_weights = WEIGHT_FILES.fullmatch(name) or _OTHER_WEIGHT_FILES.fullmatch(name)
            if name == self._one_file or (has_weights and not self._one_file):
                raise RuntimeError(
                    f"isoshard: {self._folder / name} already exists. Remove it, or export to another place."
                )

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Files appear only once all are written, and replace none."""
        new_folders = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".isoshard-", dir=self._folder) as temporary:
                (scratch := Path(temporary, "new")).mkdir()
                yield scratch
                for file in scratch.rglob("*.safetensors"):  # The library lets only their owner read them.
                    file.chmod(scratch.stat().st_mode & 0o666)
                written, present = set(os.listdir(scratch)), set(os.listdir(self._folder))
                for name in sorted(written & present):
                    self._require_fit_to_stay(self._folder / name, scratch / name)
                for name in sorted(written - present):
                    os.replace(scratch / name, self._folder / name)
                    self._done.files.append(str(self._folder / name))
        except (OSError, SafetensorError) as error:
            raise RuntimeError(
                f"isoshard: cannot export to {self._folder}: {error}. Give a place that has room, and that you may "
                "write to."
            ) from error
        finally:
            for folder in new_folders:
                with contextlib.suppress(OSError):  # It is not empty.
                    folder.rmdir()

    def _require_fit_to_stay(self, present: Path, ours: Path) -> None:
        """The user's own settings for generation stay, and so does a configuration that is for these weights."""
        if present.name == hub.GENERATION_CONFIG or (present.name == hub.CONFIG and self._one_file):
            return
        problem = "already exists"
        if present.name == hub.CONFIG:
            theirs, own = hub.read_json(present), hub.read_json(ours)
            compared = (theirs.keys() & own.keys() | {"model_type"}) - {"transformers_version", "_name_or_path"}
            if (key := min((key for key in compared if theirs.get(key) != own.get(key)), default=None)) is None:
                return
            problem = f"already exists, and its '{key}' is not this model's"
        raise RuntimeError(f"isoshard: {present} {problem}. Remove it, or export to another place.")

    def _rebuilt(self, adapted: str) -> merging.Rebuilt:
        holds = f"isoshard: {self._path} holds a PEFT model ('{adapted}')"
        if not self._origin.adapters:
            raise RuntimeError(
                f"{holds}, and not its configuration. Put {hub.ADAPTER_CONFIG} in the folder that you export, as "
                "the save_pretrained of your LoraConfig writes it. If the base is not a transformers model, fill it in "
                "one process with isoshard.load, and call its save_pretrained."
            )
        if self._config is None:
            raise RuntimeError(f"{holds}, and not the configuration of its base. Name that model with --base.")
        if self._one_file and not self._options.merge:
            raise RuntimeError(f"{holds}, and an adapter has two files. Export to a folder, or add --merge.")
        try:
            return merging.Rebuilt(self._tensors, self._config, self._origin)
        except (ImportError, KeyError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"{holds}, which cannot be rebuilt ({error!r}). Install the transformers and peft that trained it."
            ) from error

    def _base_files(self) -> Files:
        if self._base is None:
            raise RuntimeError(f"isoshard: {self._path} lacks the base model's weights. Name it with --base.")
        return Files(hub.find(self._base))

    def _is_resized(self) -> bool:
        file = self._side_file(hub.CONFIG)
        return bool(file and self._config and hub.read_json(file).get("vocab_size") != self._config.get("vocab_size"))

    def _write_model(self, scratch: Path) -> None:
        config = None if self._config is None else dict(self._config)
        skeleton = self._skeleton()
        if config is not None and not self._one_file:
            self._keep_tied_once(config, skeleton)
        tensors, dtype = self._tensors, self._options.dtype
        if dtype is not None:
            tensors = saved_form.cast(tensors, dtype, skeleton, self._stored.has_file_names)
        elif skeleton is not None and not self._stored.has_file_names:
            # As in `save_pretrained`. With the configuration's own, `from_pretrained` might round the weights.
            dtypes = (tensors[name].dtype for name, _ in skeleton.named_parameters() if name in tensors)
            dtype = next((each for each in dtypes if each.is_floating_point and each.itemsize > 1), None)
        if skeleton is not None and not self._stored.has_file_names:
            unsaved = () if self._one_file else transformers_weights.unsaved_names(skeleton)
            tensors = {name: source for name, source in tensors.items() if name not in unsaved}
            tensors = saved_form.with_file_names(tensors, skeleton, self._names_in_base())
        sizes = {name: source.bytes for name, source in tensors.items()}
        shards = {self._one_file: list(sizes)} if self._one_file else _divide(sizes, self._options.shard_bytes)
        for number, (file, members) in enumerate(shards.items(), 1):
            save_file({name: tensors[name].whole().contiguous() for name in members}, scratch / file, {"format": "pt"})
            if number < len(shards):
                self._report(f"Wrote {number} of {len(shards)} files")
        self._done.tensors, self._done.bytes = len(sizes), sum(sizes.values())
        if len(shards) > 1:
            places = {name: file for file, members in shards.items() for name in members}
            index = {"metadata": {"total_size": self._done.bytes}, "weight_map": places}
            (scratch / hub.INDEX).write_text(json.dumps(index, indent=1))
        if config is not None:
            self._write_configs(config, dtype, scratch)
        elif self._path.name == TRAINERS_MODEL and not self._one_file:
            self._done.notes.append("The trainer saved no config.json. Copy the model's, or export again with --base.")

    def _skeleton(self) -> Any:
        skeleton = saved_form.skeleton_of(self._stored, self._options.dtype)
        if skeleton is None or self._stored.has_origin or self._stored.has_file_names:
            return skeleton
        # The configuration did not come with the weights, and `from_pretrained` only warns of those that it lacks.
        ties = transformers_weights.ties_of(skeleton)
        lacking = [name for name, _ in skeleton.named_parameters() if name not in self._tensors and name not in ties]
        if not lacking:
            return skeleton
        if "auto_map" in (self._config or ()):  # Code on the hub has a class of the same name.
            return None
        found = matching.match(self._tensors, skeleton, skeleton.state_dict())
        if found.keys().isdisjoint(skeleton.state_dict()):
            raise RuntimeError(
                f"isoshard: {self._path} has no tensor of the {type(skeleton).__name__} that {hub.CONFIG} describes, "
                f"such as '{lacking[0]}'. Give --base the model that was trained."
            )
        if lacking := [name for name in lacking if name not in found]:
            self._done.notes.append(
                f"{hub.CONFIG} describes a {type(skeleton).__name__}, whose '{lacking[0]}' is not in the checkpoint. "
                "Load the export with the class that was trained."
            )
        return skeleton

    def _names_in_base(self) -> Collection[str] | None:
        """`None` unless they are on this machine."""
        path = self._base_path
        with contextlib.suppress(OSError, RuntimeError):
            if path is not None and (entry := hub.entry_in(path) if path.is_dir() else path):
                return hub.shards_listed_in(entry) if entry.suffix == ".json" else Files(entry).sources
        return None

    def _keep_tied_once(self, config: dict[str, Any], skeleton: Any) -> None:
        tensors, ties = self._tensors, self._origin.ties
        if ties is None and skeleton is not None:
            ties = transformers_weights.ties_of(skeleton)
        elif ties is None and config.get("tie_word_embeddings") and (head := tensors.get("lm_head.weight")):
            # The input's table is a model's first of that shape.
            table = next((n for n, s in tensors.items() if s.shape == head.shape and n != "lm_head.weight"), None)
            ties = {"lm_head.weight": table} if table and torch.equal(head.whole(), tensors[table].whole()) else {}
        present = {copy: kept for copy, kept in (ties or {}).items() if copy in tensors and kept in tensors}
        copies = {copy for copy, kept in present.items() if torch.equal(tensors[copy].whole(), tensors[kept].whole())}
        self._tensors = {name: source for name, source in tensors.items() if name not in copies}
        if present and not copies:
            config["tie_word_embeddings"] = False

    def _write_configs(self, config: dict[str, Any], dtype: torch.dtype | None, scratch: Path) -> None:
        if dtype is not None:
            config = _with_dtype(config | {"dtype": None}, str(dtype).removeprefix("torch."))
        if self._origin.architecture is not None:
            config["architectures"] = [self._origin.architecture]
        if self._options.merge or (config.get("quantization_config") or {}).get("quant_method") == "torchao":
            config.pop("quantization_config", None)  # The weights are plain again.
        (scratch / hub.CONFIG).write_text(json.dumps(config, indent=1))
        if self._one_file:
            return
        if self._origin.generation_config is not None:
            (scratch / hub.GENERATION_CONFIG).write_text(self._origin.generation_config)
        elif file := self._side_file(hub.GENERATION_CONFIG):
            shutil.copyfile(file, scratch / hub.GENERATION_CONFIG)

    def _copy_tokenizer(self, scratch: Path) -> None:
        if self._config is None or hub.tokenizer_files(self._folder):
            return
        files = next(filter(None, map(hub.tokenizer_files, self._side_folders)), [])
        for file in files:
            shutil.copyfile(file, scratch / file.name)
        if not files:
            self._done.notes.append("No tokenizer was found. Save yours there, or export again with --base.")
        elif self._is_resized():
            self._done.notes.append(
                "The vocabulary is not the base model's. If you added tokens, save your tokenizer there."
            )

    def _copy_custom_code(self, scratch: Path) -> None:
        """As `save_pretrained` does, for a model whose class came with its files."""
        if "auto_map" not in (self._config or ()) or not (scratch / hub.CONFIG).exists():
            return
        for folder in self._side_folders:
            if any(folder.glob("modeling*.py")):
                for file in folder.glob("*.py"):
                    if not (self._folder / file.name).exists():
                        shutil.copyfile(file, scratch / file.name)
                return


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model's towers have configurations of their own."""
    inner = {k: _with_dtype(v, dtype) for k, v in config.items() if isinstance(v, dict) and "model_type" in v}
    return config | inner | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, dtype)


def _divide(sizes: dict[str, int], shard_bytes: int) -> dict[str, list[str]]:
    shards: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if shards[-1] and used + size > shard_bytes:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    if len(shards) == 1:
        return {hub.WEIGHTS: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
