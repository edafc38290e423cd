"""Looks at runs and converts their files: pretrained weights, comparisons, the ledger and the command."""
