"""The commands of `isoshard`."""
