"""What a training loop is made of: micro-batches, losses, optimizers and first weights."""
