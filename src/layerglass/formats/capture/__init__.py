"""Our own format for recorded runs, which docs/reference/capture.md describes."""
