"""Weights in Hugging Face's layout: into a sharded model, and out of a checkpoint. See docs/pretrained.md."""
