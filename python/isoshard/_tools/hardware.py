"""What a run's bits depend on in its GPU and in NCCL. Ledgers and dumps record it, and their reports cite it."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist

_NCCL_SETTINGS = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE", "NCCL_TUNER_PLUGIN"),
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS"),
)


def facts_of(device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {"device": device.type}
    properties = torch.cuda.get_device_properties(device)
    facts = {"device": properties.name, "SMs": str(properties.multi_processor_count)}
    if dist.is_available() and dist.is_nccl_available():
        facts |= {"NCCL": ".".join(map(str, torch.cuda.nccl.version())), **_nccl_settings()}
    return facts


def _nccl_settings() -> dict[str, str]:
    """As NCCL finds them: the environment overrides the user's file, which overrides the system's."""
    found: dict[str, str] = {}
    for file in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        with contextlib.suppress(OSError):
            found.update(line.strip().partition("=")[::2] for line in Path(file).read_text("latin-1").splitlines())
    found.update(os.environ)
    return {name: found[name] for name in _NCCL_SETTINGS if name in found}


def causes_in(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    """A sentence for each difference that changes bits. A run that did not record its side gives none."""
    causes = []
    if "SMs" in a and "SMs" in b and a["SMs"] != b["SMs"]:  # Random kernels size their grid by that count.
        causes.append(
            f"One cause can be the GPUs: A's has {a['SMs']} SMs and B's {b['SMs']}, so they draw other random numbers "
            "from one seed. Use one model of GPU."
        )
    unlike = [name for name in ("NCCL", *_NCCL_SETTINGS) if a.get(name) != b.get(name)]
    if "NCCL" in a and "NCCL" in b and unlike:
        values = "; ".join(f"{name} is {a.get(name, 'unset')} in A and {b.get(name, 'unset')} in B" for name in unlike)
        causes.append(
            f"One cause can be NCCL ({values}), if it adds up anything, as it does under tensor parallelism. Use one "
            "version, with the same settings."
        )
    return causes
