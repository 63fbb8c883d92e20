"""A capture with tensors, as a model that has already run."""
