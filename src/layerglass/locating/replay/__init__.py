"""Finds the steps at which a suspect model departs from a golden one. docs/how-it-works.md has the method."""
