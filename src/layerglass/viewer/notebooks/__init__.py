"""layerglass in Jupyter: the launcher tile, the magic, and results in cells."""
