"""Reads a checkpoint's pickles without running code from them. Nothing else unpickles what comes from storage."""

from .allowed import ForbiddenName
from .unpicklers import load_archive, load_index

__all__ = ["ForbiddenName", "load_archive", "load_index"]
