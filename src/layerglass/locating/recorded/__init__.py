"""Diagnoses runs that were recorded elsewhere."""
