"""Reproducible mode: rule 7 of docs/numerics.md."""
