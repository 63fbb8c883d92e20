"""Ascend chips: the compiler, the operator stores of a toolkit, and the tables."""
