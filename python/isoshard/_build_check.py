"""Refuses to load an extension that was built for another torch: LibTorch has no stable C++ ABI."""

from pathlib import Path

import torch

_FIX = "Run `make` in the isoshard checkout, or `pip install --no-build-isolation --force-reinstall --no-deps .` there."
_record = Path(__file__).with_name("_built_for_torch.txt")

if not _record.exists():
    raise ImportError(f"isoshard: its C++ extension has not been built. {_FIX}")
if (_built_for := _record.read_text().strip()) != str(torch.__version__):
    raise ImportError(f"isoshard: it was built for torch {_built_for}, and this is torch {torch.__version__}. {_FIX}")
