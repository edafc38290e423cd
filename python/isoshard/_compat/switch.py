"""Puts isoshard in the place of FSDP2, for trainers that call `fully_shard` themselves."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from .._api.modules import register_fsdp_forward_method, share_comm_ctx
from .._api.wrap import fully_shard
from .torch_internals import fsdp2_namespaces


def replace_fsdp2() -> None:
    """From now on, `torch.distributed.fsdp.fully_shard` is isoshard's. Call it before importing the trainer."""
    for namespace in fsdp2_namespaces():
        for function in (fully_shard, register_fsdp_forward_method, share_comm_ctx):
            setattr(namespace, function.__name__, function)


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """As `python script arguments` would, after `replace_fsdp2`."""
    replace_fsdp2()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")
