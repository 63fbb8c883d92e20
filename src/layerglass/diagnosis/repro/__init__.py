"""Writes each culprit on its own, with its real inputs and a script that needs only the runtime."""
