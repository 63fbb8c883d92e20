"""Run a model one operator at a time, keep its tensors, and run any of its steps again."""
