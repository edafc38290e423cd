"""Says whether the difference between two runs is a bug. The statistics and the rules are in src/parity/."""
