"""Compiles a model again, with its own back end and options, to see the graphs and the kernels that come out."""
