"""Writes a checkpoint's model as safetensors, laid out as `transformers` expects."""

import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from .._runtime.ranks import Ranks
from .folder import local_path
from .reader import Reader

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

# What PEFT adds to a model's names.
_ADAPTED = re.compile(r"^(base_model\.model|prompt_encoder)\.|\.base_layer\.|\.lora_\w+\.default\b")


@dataclass(frozen=True)
class Exported:
    files: list[str]
    tensors: int
    bytes: int
    skipped: list[str]  # State that is not a tensor, which safetensors cannot hold.


def export(
    checkpoint: Path, output: Path, dtype: torch.dtype | None, shard_bytes: int, report: Callable[[str], None]
) -> Exported:
    """`output` is a folder, or one `.safetensors` file. Memory stays near the size of one output file."""
    output = local_path(output)
    reader = Reader(checkpoint, Ranks())
    keys = reader.model_keys()
    if adapted := next(filter(_ADAPTED.search, keys), None):
        raise RuntimeError(
            f"isoshard: {checkpoint} holds a PEFT model ('{adapted}'), and transformers would know none of its names. "
            "Build the PEFT model in one process, fill it with isoshard.load, and call its save_pretrained, or "
            "merge_and_unload first."
        )
    infos = {name: info for name, key in keys.items() if (info := reader.tensor_info(key))}
    sizes = {name: info.size.numel() * _dtype_of(info, dtype).itemsize for name, info in infos.items()}
    is_one_file = output.suffix == ".safetensors"
    folder = output.parent if is_one_file else output
    shards = {output.name: list(sizes)} if is_one_file else _divide(sizes, shard_bytes)
    _require_free(folder, shards, is_one_file)

    folder.mkdir(parents=True, exist_ok=True)
    # Files appear only once all are written.
    with tempfile.TemporaryDirectory(prefix=".isoshard-", dir=folder) as scratch:
        for file, members in shards.items():
            report(f"Writing {folder / file}")
            blanks = {
                keys[name]: torch.empty(infos[name].size, dtype=_dtype_of(infos[name], dtype)) for name in members
            }
            values = reader.read(blanks)
            save_file({name: values[keys[name]] for name in members}, Path(scratch, file), metadata={"format": "pt"})
            del blanks, values
        if len(shards) > 1:
            places = {name: file for file, members in shards.items() for name in members}
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
            Path(scratch, "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
        if "transformers_config" in reader.paths and not (folder / "config.json").exists():
            config = json.loads(reader.read({"transformers_config": None})["transformers_config"])
            if dtype is not None:
                config["dtype"] = str(dtype).removeprefix("torch.")
            Path(scratch, "config.json").write_text(json.dumps(config, indent=1))
        files = sorted(os.listdir(scratch))
        for file in files:
            os.replace(Path(scratch, file), folder / file)
    return Exported(
        [str(folder / file) for file in files], len(infos), sum(sizes.values()), sorted(keys.keys() - infos)
    )


def _dtype_of(info: TensorStorageMetadata, wanted: torch.dtype | None) -> torch.dtype:
    stored = info.properties.dtype
    return wanted if wanted is not None and stored.is_floating_point and stored.itemsize > 1 else stored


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
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _require_free(folder: Path, shards: dict[str, list[str]], is_one_file: bool) -> None:
    """`transformers` would prefer an old `model.safetensors` to a new index."""
    for file in sorted(folder.iterdir()) if folder.is_dir() else ():
        if file.name in shards or (not is_one_file and _WEIGHTS.fullmatch(file.name)):
            raise RuntimeError(f"isoshard: {file} already exists. Remove it, or export to another place.")
