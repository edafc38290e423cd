"""Which dtype each parameter computes in, and what follows from that."""
