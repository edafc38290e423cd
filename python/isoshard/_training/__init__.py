"""Losses, the optimizer and the sampler."""
