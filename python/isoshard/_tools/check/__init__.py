"""`isoshard check`."""
