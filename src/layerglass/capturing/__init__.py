"""Runs that were recorded: their trees of calls, and our own captures of them."""
