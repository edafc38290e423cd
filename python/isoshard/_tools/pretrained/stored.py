"""Finds the model in what a run has left: a checkpoint, a series of them, or a trainer's folder."""

import functools
import gc
import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..._checkpoints import origin as origins
from ..._checkpoints.reader import Reader
from ..._checkpoints.runs import finished_in
from ..._checkpoints.storage.home import MANIFEST, METADATA
from ..._checkpoints.storage.locations import Location, names_in
from . import hub
from .files import Box, Source

WEIGHT_FILES = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json")
TRAINERS_MODEL = "pytorch_model_fsdp_0"


@dataclass
class Stored:
    path: Location
    tensors: dict[str, Source]
    skipped: list[str] = field(default_factory=list)  # State that is not a tensor.
    config: dict[str, Any] | None = None
    origin: origins.Origin = field(default_factory=origins.Origin)
    has_origin: bool = False
    has_file_names: bool = False  # Rather than those of the model's `state_dict`.

    @classmethod
    def in_checkpoint(cls, reader: Reader) -> "Stored":
        def read(key: str, box: Box) -> Tensor:
            gc.collect(1)  # `torch.load` leaves its copies in reference cycles.
            return reader.data.read({key: None})[key][box]  # type: ignore[no-any-return]

        keys = reader.model_keys()
        infos = {name: info for name, key in keys.items() if (info := reader.tensor_info(key))}
        tensors = {n: Source(i.size, i.properties.dtype, functools.partial(read, keys[n])) for n, i in infos.items()}
        config, origin = origins.read(reader)
        return cls(reader.path, tensors, sorted(keys.keys() - tensors), config, origin, origin != origins.Origin())


def is_checkpoint(folder: Location) -> bool:
    return not {METADATA, MANIFEST}.isdisjoint(names_in(folder))


def model_within(folder: Location) -> Location:
    """A checkpoint, an adapter's file, a folder of weights, or else the folder itself."""
    names = names_in(folder)
    if is_checkpoint(folder):
        return folder
    for name in (TRAINERS_MODEL, hub.ADAPTER_WEIGHTS):
        if name in names:
            return folder / name
    if any(map(WEIGHT_FILES.fullmatch, names)):
        return folder
    if trainers := [int(name[11:]) for name in names if re.fullmatch("checkpoint-[0-9]+", name)]:
        raise RuntimeError(
            f"isoshard: {folder} has a trainer's checkpoints. Give one, such as checkpoint-{max(trainers)}."
        )
    return next(iter(finished_in(folder).values()), folder)
