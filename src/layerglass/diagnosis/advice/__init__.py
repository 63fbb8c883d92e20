"""Which layers to keep in higher precision."""
