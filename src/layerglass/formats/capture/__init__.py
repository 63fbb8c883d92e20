"""Our own format for recorded runs, whose files docs/reference/run-format.md lists."""
