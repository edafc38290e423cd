"""One side of a comparison: tensors by name, read one at a time, and whatever is known about how they were made."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..._wrap.parameters.slots import plain_name
from ..pretrained.stored import Stored

_VERSION_KEY, _FACTS_KEY = "isoshard_gradients_version", "isoshard_gradients"
_VERSION = "1"

Read = Callable[[], Tensor | None]


@dataclass
class ParameterFacts:
    layer: str = ""
    stored_dtype: torch.dtype | None = None
    compute_dtype: torch.dtype | None = None
    weight_hashes: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Run:
    label: str
    tensors: dict[str, Read]
    ties: list[list[str]] = field(default_factory=list)
    holds_weights: bool = False
    notes: list[str] = field(default_factory=list)
    aliases: set[str] = field(default_factory=set)  # Names that were not saved, and stand for a tied tensor.
    stored: Stored | None = None  # If it is a checkpoint.
    config: Path | None = None  # If it is a model's files, with their configuration.
    # From `dump_gradients`.
    ranks: int = 0
    layers: list[str] = field(default_factory=list)
    parameters: dict[str, ParameterFacts] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)

    def keep(self, name: str, tensor: Tensor | None) -> None:
        self.tensors[name] = lambda: tensor

    def take_metadata(self, metadata: Mapping[str, str]) -> None:
        """From a safetensors header."""
        # `safetensors.torch.save_model` notes each tied name that it drops.
        self.ties += [[kept, tied] for tied, kept in metadata.items() if kept in self.tensors]
        self.holds_weights = metadata.get("format") == "pt"
        if _VERSION_KEY not in metadata:
            return
        if metadata[_VERSION_KEY] != _VERSION:
            raise RuntimeError(f"it has format version {metadata[_VERSION_KEY]!r}. Upgrade isoshard")
        facts = json.loads(metadata[_FACTS_KEY])
        self.ranks, self.layers = int(facts["ranks"]), list(map(str, facts["layers"]))
        if not 0 < self.ranks < 2**31:
            raise ValueError(f"it records {self.ranks} ranks")
        self.hardware = {name: str(value) for name, value in facts.get("hardware", {}).items()}
        for entry in facts["parameters"]:
            stored, compute = (_dtype_named(entry[kind]) for kind in ("stored_dtype", "compute_dtype"))
            hashes = {str(dtype): str(value) for dtype, value in entry["weight_hashes"].items()}
            names = list(map(str, entry["names"]))
            self.parameters |= dict.fromkeys(names, ParameterFacts(str(entry["layer"]), stored, compute, hashes))
            self.ties.append(names)

    def rename(self, rename: Callable[[str], str]) -> None:
        self.tensors = {rename(name): read for name, read in self.tensors.items()}
        self.parameters = {rename(name): facts for name, facts in self.parameters.items()}
        self.ties = [list(map(rename, tie)) for tie in self.ties if len(tie) > 1]

    def use_plain_names(self) -> None:
        plain = _plain_names([*self.tensors, *self.parameters, *(name for tie in self.ties for name in tie)])
        keys: dict[str, str] = {}
        for key in self.tensors:
            if keys.setdefault(plain[key], key) != key:
                raise RuntimeError(
                    f"isoshard: {self.label} has both {keys[plain[key]]!r} and {key!r}, which name one parameter. "
                    "Keep one of them."
                )
        self.rename(plain.__getitem__)


def _dtype_named(name: str | None) -> torch.dtype | None:
    dtype = None if name is None else getattr(torch, name)
    if not isinstance(dtype, torch.dtype | None):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _plain_names(names: Iterable[str]) -> dict[str, str]:
    """DDP's `module.` goes too, unless that is all that tells two names apart."""
    plain = {name: plain_name(name) for name in names}
    while True:
        taken = set(plain.values())
        everywhere = all(name.startswith("module.") for name in taken)
        shorter = {
            key: name.removeprefix("module.") if everywhere or name.removeprefix("module.") not in taken else name
            for key, name in plain.items()
        }
        if shorter == plain:
            return plain
        plain = shorter


def fill_in_ties(runs: list[Run]) -> None:
    """A tied weight may be saved under either name, or under both."""
    wanted = {name for run in runs for name in run.tensors}
    for tie in [tie for run in runs for tie in run.ties]:
        for run in runs:
            if saved := next((name for name in tie if name in run.tensors), None):
                for name in wanted.intersection(tie) - run.tensors.keys():
                    run.tensors[name] = run.tensors[saved]
                    run.aliases.add(name)
