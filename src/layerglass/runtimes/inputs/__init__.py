"""Inputs for a run: from files, text, images and sound, or seeded; and fitted to each model."""
