"""Compares two language models while they decode: `--generate`, and the check of the cache in a plain `diff`."""
