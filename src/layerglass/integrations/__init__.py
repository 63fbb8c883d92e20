"""Callbacks for trainers, and the TensorBoard plug-in."""
