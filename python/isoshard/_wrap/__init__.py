"""Makes a model sharded or replicated. It knows nothing of what is built on it, which may only listen."""
