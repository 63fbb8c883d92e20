"""Faults that need the right input: try many inputs on outputs alone, then diagnose the smallest that fails."""
