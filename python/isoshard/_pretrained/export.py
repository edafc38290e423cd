"""Writes a checkpoint's model as safetensors, laid out as `transformers` or PEFT expects."""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .._checkpoints import origin as origins
from .._checkpoints.reader import Reader
from .._checkpoints.series import finished_in
from .._checkpoints.storage.home import METADATA
from .._checkpoints.storage.locations import Location, Remote, locate, names_in
from .._runtime.ranks import Ranks
from . import hub, merging
from .files import Box, Files, Source

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json")
_TRAINERS_MODEL = "pytorch_model_fsdp_0"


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
    found = _model_within(given)
    if isinstance(found, Path) and METADATA not in names_in(found) and any(map(_WEIGHTS.fullmatch, names_in(found))):
        # A trainer that has gathered the weights saves them as safetensors.
        adapter = found / merging.ADAPTER_WEIGHTS
        model = _Model(found, Files(adapter if adapter.exists() else found).sources)
        return _Export(model, given, target, options, report).carry_out()
    with Reader(found, Ranks()) as reader:
        return _Export(_model_in(reader), given, target, options, report).carry_out()


@dataclass
class _Model:
    path: Location
    tensors: dict[str, Source]
    skipped: list[str] = field(default_factory=list)
    config: dict[str, Any] | None = None
    origin: origins.Origin = field(default_factory=origins.Origin)


def _model_in(reader: Reader) -> _Model:
    def read(key: str, box: Box) -> torch.Tensor:
        return reader.read({key: None})[key][box]  # type: ignore[no-any-return]

    keys = reader.model_keys()
    infos = {name: info for name, key in keys.items() if (info := reader.tensor_info(key))}
    tensors = {
        name: Source(i.size, i.properties.dtype, functools.partial(read, keys[name])) for name, i in infos.items()
    }
    return _Model(reader.path, tensors, sorted(keys.keys() - tensors), *origins.read(reader))


def _model_within(folder: Location) -> Location:
    names = names_in(folder)
    if METADATA in names:
        return folder
    if _TRAINERS_MODEL in names:
        return folder / _TRAINERS_MODEL
    if any(map(_WEIGHTS.fullmatch, names)):
        return folder
    if trainers := [int(name[11:]) for name in names if re.fullmatch("checkpoint-[0-9]+", name)]:
        raise RuntimeError(
            f"isoshard: {folder} has a trainer's checkpoints. Give one, such as checkpoint-{max(trainers)}."
        )
    return next(iter(finished_in(folder).values()), folder)


class _Export:
    def __init__(
        self, model: _Model, given: Location, output: Path, options: Options, report: Callable[[str], None]
    ) -> None:
        self._path, self._options, self._report = model.path, options, report
        self._one_file = output.name if output.suffix == ".safetensors" else None
        self._folder = output.parent if self._one_file else output
        self._tensors, self._config, self._origin = model.tensors, model.config, model.origin
        self._done = Exported(skipped=model.skipped)
        # A trainer may have left the model's other files beside its checkpoint.
        self._side_folders = [given] if isinstance(given, Path) else []
        if not self._origin.adapters and (file := self._side_file(hub.ADAPTER_CONFIG)):
            self._origin.adapters = {"default": hub.read_json(file)}
        bases = (adapter.get("base_model_name_or_path") for adapter in self._origin.adapters.values())
        self._base = self._origin.source = options.base or self._origin.source or next(bases, None)

    def _side_file(self, name: str) -> Path | None:
        return next((folder / name for folder in self._side_folders if (folder / name).is_file()), None)

    def _find_base(self) -> None:
        if self._base is not None and (self._options.base or not self._one_file):
            try:
                found = hub.find(self._base, with_weights=False)
                self._side_folders.append(found if found.is_dir() else found.parent)
            except RuntimeError as error:
                if self._options.base:
                    raise
                self._report(f"The base model was not found: {error}")
        if self._config is None and (file := self._side_file(hub.CONFIG)):
            self._config = hub.read_json(file)

    def carry_out(self) -> Exported:
        self._require_free()
        self._find_base()
        adapted = merging.adapted_name(list(self._tensors))
        if self._options.merge and not adapted:
            raise RuntimeError(f"isoshard: {self._path} has no adapter to merge. Leave out --merge.")
        rebuilt = self._rebuilt(adapted) if adapted else None
        with self._scratch() as scratch:
            if rebuilt is not None and not self._options.merge:
                self._write_adapters(rebuilt, scratch)
            else:
                if rebuilt is not None:
                    self._report("Merging the adapter")
                    self._tensors = rebuilt.merged(scratch.parent, self._base_files)
                self._write_model(scratch)
            if not self._one_file:
                self._copy_tokenizer(scratch)
        return self._done

    def _require_free(self) -> None:
        """`transformers` would prefer an old `model.safetensors` to a new index, and an adapter to both."""
        for name in names_in(self._folder):
            if name == self._one_file or (not self._one_file and _WEIGHTS.fullmatch(name)):
                raise RuntimeError(
                    f"isoshard: {self._folder / name} already exists. Remove it, or export to another place."
                )

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Files appear only once all are written, and replace none."""
        is_new = not self._folder.exists()
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=".isoshard-", dir=self._folder) as temporary:
                (scratch := Path(temporary, "new")).mkdir()
                yield scratch
                for file in scratch.rglob("*.safetensors"):  # The library lets only their owner read them.
                    file.chmod(scratch.stat().st_mode & 0o666)
                for name in sorted(set(os.listdir(scratch)) - set(os.listdir(self._folder))):
                    os.replace(scratch / name, self._folder / name)
                    self._done.files.append(str(self._folder / name))
        finally:
            if is_new and not names_in(self._folder):
                self._folder.rmdir()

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

    def _write_adapters(self, rebuilt: merging.Rebuilt, scratch: Path) -> None:
        self._report(f"Writing {self._folder / merging.ADAPTER_WEIGHTS}")
        written = rebuilt.save_adapters(scratch, self._options.dtype, self._is_resized())
        self._done.tensors, self._done.bytes = len(written), sum(tensor.nbytes for tensor in written.values())

    def _write_model(self, scratch: Path) -> None:
        config = None if self._config is None else dict(self._config)
        if config is not None and not self._one_file:
            self._keep_tied_once(config)
        tensors = self._tensors
        sizes = {name: source.shape.numel() * self._dtype_of(source).itemsize for name, source in tensors.items()}
        shards = {self._one_file: list(sizes)} if self._one_file else _divide(sizes, self._options.shard_bytes)
        for file, members in shards.items():
            self._report(f"Writing {self._folder / file}")
            values = {name: tensors[name].whole().to(self._dtype_of(tensors[name])).contiguous() for name in members}
            save_file(values, scratch / file, metadata={"format": "pt"})
            del values
        self._done.tensors, self._done.bytes = len(sizes), sum(sizes.values())
        if len(shards) > 1:
            places = {name: file for file, members in shards.items() for name in members}
            index = {"metadata": {"total_size": self._done.bytes}, "weight_map": places}
            (scratch / hub.INDEX).write_text(json.dumps(index, indent=1))
        if config is not None:
            self._write_configs(config, scratch)
        elif self._path.name == _TRAINERS_MODEL and not self._one_file:
            self._done.notes.append("The trainer saved no config.json. Copy the model's, or export again with --base.")

    def _dtype_of(self, source: Source) -> torch.dtype:
        is_cast = source.dtype.is_floating_point and source.dtype.itemsize > 1
        return self._options.dtype if self._options.dtype is not None and is_cast else source.dtype

    def _keep_tied_once(self, config: dict[str, Any]) -> None:
        tensors, ties = self._tensors, self._origin.ties
        if ties is None and config.get("tie_word_embeddings") and (head := tensors.get("lm_head.weight")):
            # The input's table is a model's first of that shape.
            table = next((n for n, s in tensors.items() if s.shape == head.shape and n != "lm_head.weight"), None)
            ties = {"lm_head.weight": table} if table and torch.equal(head.whole(), tensors[table].whole()) else {}
        present = {copy: kept for copy, kept in (ties or {}).items() if copy in tensors and kept in tensors}
        if all(torch.equal(tensors[copy].whole(), tensors[kept].whole()) for copy, kept in present.items()):
            self._tensors = {name: source for name, source in tensors.items() if name not in present}
        else:
            config["tie_word_embeddings"] = False

    def _write_configs(self, config: dict[str, Any], scratch: Path) -> None:
        if self._options.dtype is not None:
            config["dtype"] = str(self._options.dtype).removeprefix("torch.")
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
