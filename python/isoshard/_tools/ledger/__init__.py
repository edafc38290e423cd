"""Fingerprints of every step of a run, and where two runs part. docs/ledger.md describes them."""
