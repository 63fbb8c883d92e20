"""Shows that the culprits account for the difference in the outputs."""
