"""Models with known faults, each with a healthy control. `score.py` runs them.

They were used during development, and their expected places and causes are model-labelled.
"""
