"""Stage 2 of `diff`: finds the steps at which the suspect departs from the golden. It knows no framework."""
