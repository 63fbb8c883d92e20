"""Records a model's run in a folder, so that `diff` can diagnose it later."""
