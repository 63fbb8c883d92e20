"""Which of a model's operators a target can run, and what to do about the others."""

from layerglass.op_support.analysis import Analysis
from layerglass.op_support.api import analyze

__all__ = ["Analysis", "analyze"]
