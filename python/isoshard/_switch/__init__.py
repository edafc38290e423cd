"""The switch, which is rule 7 of docs/numerics.md. Only this folder infers anything about a script."""
