"""Watches a PyTorch model while the user's own code runs it."""
