"""Atomic, verified checkpoints in PyTorch's distributed checkpoint format. docs/checkpoints.md describes them."""

from .loading import load
from .saving import save
from .series import Checkpoints

__all__ = ["Checkpoints", "load", "save"]
