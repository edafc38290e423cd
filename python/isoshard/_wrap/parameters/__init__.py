"""How parameters and their gradients lie in modules, as shards or whole."""
