"""Finds the steps at which a suspect model departs from a golden one. docs/architecture.md has the method."""
