"""Atomic, verified checkpoints in PyTorch's distributed checkpoint format. docs/checkpoints.md describes them."""

from .export import export
from .loading import load
from .saving import save

__all__ = ["export", "load", "save"]
