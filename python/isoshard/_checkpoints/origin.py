"""What a checkpoint keeps of a Hugging Face model beside its weights, so that it can be exported with no script."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .._wrap.parameters.slots import plain_name
from .reader import Reader

CONFIG, SECTION, VERSION = "transformers_config", "isoshard_origin", 1


@dataclass
class Origin:
    architecture: str | None = None
    source: str | None = None  # The folder or the name on the hub that the model came from.
    ties: dict[str, str] | None = None  # From each name that transformers fills in to the one that it reads.
    generation_config: str | None = None
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)  # PEFT's configurations, the active one first.
    trained: list[str] = field(default_factory=list)  # With adapters: the parameters that are not frozen.


def base_of(model: Any) -> Any:
    """The model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def to_save(model: Any) -> dict[str, str]:
    base = base_of(model)
    if not hasattr(config := getattr(base, "config", None), "to_json_string"):
        return {}
    classes = [kind.__name__ for kind in type(base).__mro__ if kind.__module__.startswith("transformers.models.")]
    generation = getattr(base, "generation_config", None)
    origin = Origin(
        architecture=next(iter(classes), None),
        source=getattr(config, "name_or_path", None) or None,
        ties=getattr(base, "all_tied_weights_keys", None),
        generation_config=None if generation is None else generation.to_json_string(),
    )
    if adapters := getattr(model, "peft_config", None):
        active = getattr(model, "active_adapter", None)
        origin.adapters = {name: adapters[name].to_dict() for name in sorted(adapters, key=lambda name: name != active)}
        origin.trained = [plain_name(n) for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]
    text = json.dumps(
        {"version": VERSION, **asdict(origin)}, default=lambda v: sorted(v) if isinstance(v, set) else str(v)
    )
    return {CONFIG: config.to_json_string(), SECTION: text}  # type: ignore[union-attr]


def read(reader: Reader) -> tuple[dict[str, Any] | None, Origin]:
    """The model's configuration too, if there is one."""
    texts = reader.data.read({key: None for key in (CONFIG, SECTION) if key in reader.paths})
    saved = json.loads(texts.get(SECTION, "{}"))
    if (version := saved.pop("version", VERSION)) != VERSION:
        raise RuntimeError(f"isoshard: '{SECTION}' in {reader.path} has version {version!r}. Upgrade isoshard.")
    return json.loads(texts[CONFIG]) if CONFIG in texts else None, Origin(**saved)
