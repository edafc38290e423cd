"""Finds a model's files, in a folder or on the Hugging Face hub."""

import fnmatch
import json
import os
import re
from pathlib import Path
from typing import Any

WEIGHTS, INDEX, ADAPTER_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
TOKENIZER = (
    *("tokenizer*.json", "*.model", "*.spm", "*.tiktoken", "vocab.*", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "*processor_config.json"),
)
LARGEST_JSON = 256 << 20


def find(name_or_folder: str, revision: str | None = None, *, with_weights: bool = True) -> Path:
    """Downloads what is not in the hub's cache."""
    if (path := Path(name_or_folder).expanduser()).exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name_or_folder):
        raise RuntimeError(f"there is no folder {name_or_folder}. Give one, or a name on the hub.")
    try:
        from huggingface_hub import snapshot_download

        wanted = [INDEX, CONFIG, GENERATION_CONFIG, *TOKENIZER]
        folder = Path(snapshot_download(name_or_folder, revision=revision, allow_patterns=wanted))
        if with_weights:
            wanted = sorted(set(shards_listed_in(folder / INDEX).values())) if (folder / INDEX).exists() else [WEIGHTS]
            # The folder is named after the commit, which cannot move meanwhile.
            snapshot_download(name_or_folder, revision=folder.name, allow_patterns=wanted)
    except Exception as error:
        reason = str(error).strip().splitlines() or [repr(error)]
        raise RuntimeError(
            f"there is no folder {name_or_folder}, and the hub did not give it ({reason[0]}). Check the name, that "
            "huggingface_hub is installed, and that you are logged in if the model is gated."
        ) from error
    return folder


def read_json(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > LARGEST_JSON:
            raise ValueError(f"it is larger than {LARGEST_JSON >> 20} MiB")
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is no JSON object")
    except (RecursionError, ValueError) as error:
        raise RuntimeError(f"{file} is damaged ({error}). Download or save it again.") from error
    return content


def entry_in(folder: Path, *other_patterns: str) -> Path | None:
    """The file that has a model's weights, or lists its shards."""
    for pattern in (WEIGHTS, INDEX, "*.safetensors.index.json", "*.safetensors", *other_patterns):
        # macOS adds a `._` twin to each file that it archives.
        found = sorted(file for file in folder.glob(pattern) if not file.name.startswith("._"))
        if len(found) > 1:
            raise RuntimeError(
                f"{folder} has both {found[0].name} and {found[1].name}. Name one, or the shards' index."
            )
        if found:
            return found[0]
    return None


def shards_listed_in(index: Path) -> dict[str, str]:
    """Each tensor's file."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise RuntimeError(f"{index} has no weight_map. Give the index of a sharded model.")
    return {name: file.replace("\\", "/") for name, file in places.items()}


def tokenizer_files(folder: Path) -> list[Path]:
    names = [name for name in sorted(os.listdir(folder)) if any(fnmatch.fnmatch(name, each) for each in TOKENIZER)]
    return [folder / name for name in names if not name.startswith("._") and (folder / name).is_file()]
