"""Compares two training runs stage by stage: weights, data, forward, loss, backward, gradients and optimizer."""
