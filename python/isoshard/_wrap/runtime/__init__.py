"""Ties the engine's units to the modules, the ranks and torch's own calls."""
