"""Decides whether rounding explains the difference between two tensors."""
