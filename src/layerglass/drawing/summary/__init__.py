"""What a model is made of, in numbers."""

from layerglass.drawing.summary.facts import Summary, summary

__all__ = ["Summary", "summary"]
