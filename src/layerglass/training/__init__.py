"""Following training: run logs, listeners, checkpoints and diagnoses."""

import lazy_loader

# The public names are in __init__.pyi. Each is imported at its first use, so that a `Run` does not load the readers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
